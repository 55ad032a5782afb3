"""The three MMEngine hooks."""
