"""Suggests what a misspelt name was meant to be."""

from collections.abc import Iterable


def suggestion(given: str, known: Iterable[str]) -> str | None:
    import difflib

    close = difflib.get_close_matches(given, known, n=1)
    return f"Did you mean `{close[0]}`?" if close else None
