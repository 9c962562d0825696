"""Finds special tokens in text, in a time that does not grow with how many there are."""

from collections.abc import Iterable
from itertools import groupby, takewhile

import regex


def any_spelling(spellings: Iterable[str]) -> regex.Pattern[str]:
    """Matches the longest of them, as its one group. Unlike `re`, it searches without the GIL."""
    ordered = sorted(set(spellings))
    return regex.compile(f"({_trie(ordered) if ordered else '(?!)'})")


def _trie(ordered: list[str]) -> str:
    pairs = zip(ordered[0], ordered[-1], strict=False)
    shared = "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    tails = [each[len(shared) :] for each in ordered if each != shared]
    branches = "|".join(_trie([*group]) for _, group in groupby(tails, lambda each: each[0]))
    optional = "?" if len(tails) < len(ordered) else ""
    return regex.escape(shared) + (f"(?:{branches}){optional}" if tails else "")
