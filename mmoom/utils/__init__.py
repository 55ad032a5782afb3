"""General helpers, which don't depend on fault handling or on a training framework."""
