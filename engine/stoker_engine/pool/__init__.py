"""Which models are loaded, who holds each, and who must make room. Runs on the event loop."""
