"""Describing and slicing batches."""
