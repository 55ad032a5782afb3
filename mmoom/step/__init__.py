"""A step as a transaction: attempt it, then commit, or roll back and retry or skip."""
