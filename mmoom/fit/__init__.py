"""The first release showed this path in an example, so it stays."""
