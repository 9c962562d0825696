"""The plugin registry, and the built-in image captioning plugin."""
