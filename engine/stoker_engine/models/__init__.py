"""A loaded model, with everything that is built once for it."""
