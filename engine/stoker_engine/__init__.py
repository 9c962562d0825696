"""The worker process. Nothing here is public: programs use `stoker`, or the wire."""
