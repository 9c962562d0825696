"""From logits to chunks. Runs on the decode thread."""
