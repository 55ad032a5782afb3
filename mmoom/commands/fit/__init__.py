"""`mmoom fit`: measure the largest batch that fits, and say how to train with it."""
