"""What is particular to MMEngine: its models, optimizer wrappers, batches and logger."""
