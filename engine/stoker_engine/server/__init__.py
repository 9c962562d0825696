"""The socket and all state that is kept per client. Runs on the event loop."""
