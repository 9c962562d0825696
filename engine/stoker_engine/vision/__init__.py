"""From an image in a message to what the model reads in its place."""
