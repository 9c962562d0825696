"""Turns a request into prompt tokens. It runs on the preparation threads."""
