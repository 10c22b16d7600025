"""`make device`: tests and benchmarks of one device, on random weights and with no network."""
