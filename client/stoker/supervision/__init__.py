"""Starts a worker process, watches it, and starts it again."""
