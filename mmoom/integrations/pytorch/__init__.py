"""The guarded step for hand-written PyTorch loops."""
