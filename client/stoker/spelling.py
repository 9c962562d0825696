"""Accepts other spellings of a choice, and suggests what a misspelt name was meant to be."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_SYNONYMS = {"warning": "warn"}


def choice_for(given: str, choices: Iterable[T]) -> T | None:
    """The choice that was meant, whatever its case."""
    name = given.strip().lower()
    names = (name, _SYNONYMS.get(name))
    return next((each for each in choices if str(each).lower() in names), None)


def with_choices_respelled(document: object, kind: type[msgspec.Struct]) -> Any:
    """Copy plain data, with each value of a `Literal` field spelled as its type spells it."""
    return _respelled(document, msgspec.inspect.type_info(kind))


def _respelled(value: object, kind: Any) -> Any:
    for member in getattr(kind, "types", ()):
        value = _respelled(value, member)
    if isinstance(value, str):
        return choice_for(value, getattr(kind, "values", ())) or value
    if isinstance(value, list):
        return [_respelled(each, getattr(kind, "item_type", None)) for each in value]
    if isinstance(value, dict):
        fields = {each.name: each.type for each in getattr(kind, "fields", ())}
        return {name: _respelled(each, fields.get(name)) for name, each in value.items()}
    return value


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
