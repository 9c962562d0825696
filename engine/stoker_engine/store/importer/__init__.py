"""Converts a safetensors checkpoint to GGUF."""
