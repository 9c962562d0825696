"""Arguments that stand between tags, where only the schema tells a string from other values."""

import ast
import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count
from typing import Any

import msgspec

from stoker_engine.parsing.json_schema import constraints, resolved
from stoker_engine.parsing.string_patterns import string_patterns
from stoker_protocol.formats import Schema

_BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}
_KEYWORDS = {
    "null": set(),
    "boolean": set(),
    "integer": set(_BOUNDS),
    "number": set(_BOUNDS),
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "required"}
    | {"minProperties", "maxProperties"},
}
_KNOWN = {"type", "enum", "const"}.union(*_KEYWORDS.values())
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_BRACKETS = {"array": b"[", "object": b"{"}
_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
_ESCAPE = rb"""\\(?:[\\'"bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"""
_PYTHON_TOKEN = re.compile(
    rb"""'(?:[^'\\\0\r\n]|%b)*+'|"(?:[^"\\\0\r\n]|%b)*+"|True|False|None""" % (_ESCAPE, _ESCAPE)
)
_MOST_BRANCHES = 128


class _IndivisibleError(Exception):
    """A schema is no plain union of types."""


def options_of(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one type each, which together allow what this one does, or else none."""
    try:
        return _options(schema, root, count())
    except _IndivisibleError:
        return []


def _options(schema: Any, root: Schema, branches: Iterator[int]) -> list[Schema]:
    if next(branches) > _MOST_BRANCHES or not (isinstance(schema, dict) or schema is True):
        raise _IndivisibleError
    rules = constraints(resolved(schema, root))
    union = next((key for key in ("anyOf", "oneOf") if key in rules), None)
    if union is None:
        return [*_by_type(rules)]
    if not isinstance(parts := rules.pop(union), list):
        raise _IndivisibleError
    options = [
        option
        for part in parts
        for option in _options(rules | {"allOf": [part]} if rules else part, root, branches)
    ]
    kinds = [option["type"].replace("integer", "number") for option in options]
    shared = [each for each, kind in zip(options, kinds, strict=True) if kinds.count(kind) > 1]
    if union == "oneOf" and not all("enum" in each for each in shared):
        raise _IndivisibleError
    return options


def _by_type(rules: Schema) -> Iterator[Schema]:
    given = rules.get("type", [kind for kind in _KEYWORDS if kind != "integer"])
    kinds = [*map(str, given if isinstance(given, list) else [given])]
    listed = [rules["const"]] if "const" in rules else rules.get("enum", [])
    known = rules.keys() <= _KNOWN and set(kinds) <= _KEYWORDS.keys()
    if not known or not isinstance(listed, list) or rules.keys() >= {"const", "enum"}:
        raise _IndivisibleError
    for kind in dict.fromkeys(kinds):
        option = {"type": kind} | {key: rules[key] for key in rules if key in _KEYWORDS[kind]}
        if not rules.keys() & {"enum", "const"}:
            yield option
        elif values := [each for each in listed if _has_type(each, kind)]:
            yield option | {"enum": values}


@dataclass(frozen=True)
class TaggedValue:
    """How one argument may be written, and how it is read."""

    options: list[Schema]
    """With none, it is written as JSON."""
    python_types: frozenset[str]
    """Those that the model's template writes as Python does."""

    @classmethod
    def of(cls, schema: Any, root: Schema, python_types: frozenset[str]) -> "TaggedValue":
        options = options_of(schema, root)
        strings = [each for each in options if each["type"] == "string"]
        return cls([] if None in map(string_patterns, strings) else options, python_types)

    @cached_property
    def strings(self) -> list[Schema]:
        return [each for each in self.options if each["type"] == "string"]

    @cached_property
    def others(self) -> list[Schema]:
        return [each for each in self.options if each["type"] != "string"]

    @cached_property
    def takes_any_text(self) -> bool:
        return {"type": "string"} in self.strings

    @cached_property
    def brackets(self) -> bytes:
        """First bytes that begin an array or an object with a grammar of its own, and no string."""
        return b"".join(
            _BRACKETS.get(each["type"], b"")
            for each in self.others
            if len(each) > 1 or not self.takes_any_text
        )

    @cached_property
    def words(self) -> dict[bytes, bytes]:
        """The spellings of true, false and null that it allows, each with its JSON."""
        words = {}
        for python, word in _WORDS.items():
            if self._allows(value := json.loads(word)):
                words[word] = word
                if not self.strings or _type_of(value) in self.python_types:
                    words[python] = word
        return words

    def text_as_json(self, text: bytes) -> bytes:
        """Text that spells a value of another type that is allowed is that value."""
        if word := self.words.get(text):
            return word
        in_python = any(text[:1] == b for kind, b in _BRACKETS.items() if kind in self.python_types)
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            data = python_as_json(text) if in_python else text
            if data == data.strip() and self._allows(msgspec.json.decode(data)):
                return data
        return msgspec.json.encode(text.decode(errors="replace"))

    def _allows(self, value: Any) -> bool:
        return any(
            _has_type(value, each["type"])
            and value in each.get("enum", [value])
            and all(_BOUNDS[key](value, each[key]) for key in _bounds_of(each))
            for each in self.others
        )


def python_as_json(literal: bytes) -> bytes:
    """Python's lists and dicts differ from JSON's only in their strings and three words."""

    def as_json(found: re.Match[bytes]) -> bytes:
        if word := _WORDS.get(found[0]):
            return word
        text = ast.literal_eval(found[0].decode(errors="replace"))
        return msgspec.json.encode(
            text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )

    return _PYTHON_TOKEN.sub(as_json, literal)


def _bounds_of(option: Schema) -> list[str]:
    return [key for key in _BOUNDS if type(option.get(key)) in (int, float)]


def _type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def _has_type(value: Any, kind: str) -> bool:
    return _type_of(value) == kind or (kind == "number" and type(value) is int)
