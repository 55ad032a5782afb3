"""mmoom beside other trainers' answers, on the same model, data, memory cap and faults."""
