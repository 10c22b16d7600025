"""The HTTP server: OpenAI's routes, the memory routes, and the page."""
