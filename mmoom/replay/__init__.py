"""Save a failed step to a file, which `mmoom replay` runs again."""
