"""Plans that need less memory, and which one to use for a batch."""
