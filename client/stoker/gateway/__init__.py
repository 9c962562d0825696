"""OpenAI's HTTP API, served by a Stoker client, so that an open response outlives the worker."""
