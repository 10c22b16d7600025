"""Benchmarks and their baselines. They call the same code that users do."""
