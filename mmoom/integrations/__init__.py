"""One folder for each framework: its step, batch and checkpoints."""
