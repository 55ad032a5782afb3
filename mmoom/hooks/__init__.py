"""The MMEngine hooks."""
