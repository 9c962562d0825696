"""The worker's ZeroMQ server. Everything here runs on the event loop, unless it says otherwise."""
