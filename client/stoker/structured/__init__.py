"""Python types as structured output, and Python functions as tools."""
