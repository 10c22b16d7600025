"""Learning from text: the reading loop, and what it does to a memory."""
