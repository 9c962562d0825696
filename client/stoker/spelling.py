"""Suggests what a misspelt or misplaced name was meant to be."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec


def suggestion(given: str, known: Iterable[str]) -> str | None:
    import difflib

    names = sorted(known)
    close = difflib.get_close_matches(given, names, n=1, cutoff=0.7)
    close += [name for name in names if given in name.split("_") or name.startswith(given)]
    return f"Did you mean `{close[0]}`?" if close else None


def advice_on_key(key: str, table: str, document: type[msgspec.Struct]) -> str | None:
    """For a key that this TOML table, given by its dotted name, does not have."""
    tables = dict(_tables(msgspec.inspect.type_info(document), ""))
    for name, keys in tables.items():
        if key in keys:
            return f"It belongs in [{name}]." if name else "It belongs above every table."
    return suggestion(key, tables.get(table, ()))


def _tables(kind: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    if fields := getattr(kind, "fields", ()):
        yield name, [each.name for each in fields]
    for each in fields:
        yield from _tables(each.type, f"{name}.{each.name}".lstrip("."))
    for inner in filter(None, [getattr(kind, "item_type", None), *getattr(kind, "types", ())]):
        yield from _tables(inner, name)
