"""From a request to its prompt tokens. Runs on preparation threads."""
