"""The ways to run a step in less memory."""
