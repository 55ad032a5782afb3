"""Models, data and faults that the tests share."""
