"""The model pool: it loads models, shares them and evicts them. It runs on the event loop."""
