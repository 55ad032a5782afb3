"""Fine-tune a detector on real photographs, with and without faults."""
