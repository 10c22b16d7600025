"""Rehearsal: writing drills from what was read, training on them, and testing what stuck."""
