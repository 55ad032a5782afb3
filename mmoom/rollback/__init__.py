"""Copying and restoring state."""
