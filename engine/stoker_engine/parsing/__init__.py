"""Parses an answer into content, reasoning and tool calls, in each model family's syntax."""
