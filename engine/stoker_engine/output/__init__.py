"""Turns logits into tokens, and tokens into chunks. It runs on the decode thread."""
