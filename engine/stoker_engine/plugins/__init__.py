"""The operator's plugins, and the one that is built in."""
