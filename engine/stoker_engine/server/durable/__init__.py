"""Durable answers, for which a journal on disk takes the client's part in a replay."""
