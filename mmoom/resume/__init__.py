"""Outlive the process: exact resuming, signals, dead workers, hangs and restarts."""
