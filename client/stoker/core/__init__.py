"""The client's calls, connection and transport, which `Client` and `AsyncClient` share."""
