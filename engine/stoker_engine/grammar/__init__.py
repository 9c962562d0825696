"""Compiles response formats and tool schemas to llguidance grammars, for guided decoding."""
