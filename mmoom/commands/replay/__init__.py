"""`mmoom replay`: run a saved step again, and narrow its fault down."""
