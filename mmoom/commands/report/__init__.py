"""A run's events as a summary for the terminal, and as one HTML page."""
