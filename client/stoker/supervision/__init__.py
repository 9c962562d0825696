"""Starts a worker process, monitors it, and restarts it when it dies or hangs."""
