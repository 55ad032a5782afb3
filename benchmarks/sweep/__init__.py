"""Shipped configs of five toolboxes, each through a healthy run, a NaN and a memory cap."""
