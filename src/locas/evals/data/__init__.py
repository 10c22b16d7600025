"""Benchmark data in its published forms. A malformed record is named, with its file."""
