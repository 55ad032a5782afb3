"""Helpers that know nothing of faults or frameworks."""
