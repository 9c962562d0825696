"""The loaded models: each holds its weights and everything that is built once for them."""
