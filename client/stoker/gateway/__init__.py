"""The HTTP gateway. It is a Stoker client, so an open response survives a worker crash."""
