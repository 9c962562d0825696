"""How models write their reasoning and their tool calls, and how to read both. Plain logic."""
