"""Reading and limiting memory."""
