"""Holds an answer to a format, with llguidance."""
