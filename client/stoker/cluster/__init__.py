"""The Ray Serve deployments of `stoker.ray`. Ray routes each request; ZeroMQ carries its tokens."""
