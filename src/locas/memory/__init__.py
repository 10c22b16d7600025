"""A memory as a value: tensors and a small config, with no model at hand."""
