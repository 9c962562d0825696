"""The model store: it resolves a model's name to GGUF files on disk. It runs on job threads."""
