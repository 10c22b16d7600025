"""The facade: a backbone, its memory and, for a stored memory, its folder."""
