"""Answers `locas ask` from a process that has the model loaded: the server, or a resident process.

Either is a *host*, and listens on a Unix socket in the store. Only `answerer` imports torch.
"""
