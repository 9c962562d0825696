"""Reads what a user configures: the config file, key files and paths."""
