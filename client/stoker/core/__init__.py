"""The client's logic, which exists once. `Client` and `AsyncClient` are two thin faces on it."""
