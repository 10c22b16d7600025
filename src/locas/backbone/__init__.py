"""The frozen model: loading it, recognising it, and running it over a window."""
