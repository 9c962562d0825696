"""The two deployments of `stoker.ray`. Ray routes each request, and ZeroMQ carries its tokens."""
