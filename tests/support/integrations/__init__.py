"""One driver for each integration, for tests/integrations/test_contract.py.

A driver is a module with `train(job)`, which returns the weights and buffers at the end.
"""
