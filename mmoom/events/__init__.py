"""What a run tells its user: the log, the event file, and what to do next."""
