"""From a model's name to GGUF files on disk. Runs on job threads."""
