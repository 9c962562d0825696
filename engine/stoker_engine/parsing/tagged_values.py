"""Reads tool arguments that are written between tags, as in Qwen's XML syntax.

Strings are unquoted there, so only the schema can distinguish a string from another value.
"""

import ast
import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import count
from typing import Any

import msgspec

from stoker_engine.parsing.json_schema import constraints, resolve_schema
from stoker_engine.parsing.syntax import ArgumentTags, any_of
from stoker_protocol.formats import Schema

_BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}
_KEYWORDS_BY_TYPE = {
    "null": set(),
    "boolean": set(),
    "integer": set(_BOUNDS),
    "number": set(_BOUNDS),
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "required"}
    | {"minProperties", "maxProperties"},
}
_KNOWN_KEYWORDS = {"type", "enum", "const"}.union(*_KEYWORDS_BY_TYPE.values())
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_BRACKETS = {"array": b"[", "object": b"{"}
PYTHON_CONSTANTS = {b"True": b"true", b"False": b"false", b"None": b"null"}
JSON_ESCAPES = {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in b'"\\'}
JSON_ESCAPES |= {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in range(32)}
_ESCAPE = rb"""\\(?:[\\'"bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"""
_PYTHON_TOKEN = re.compile(
    rb"""'(?:[^'\\\0\r\n]|%b)*+'|"(?:[^"\\\0\r\n]|%b)*+"|True|False|None""" % (_ESCAPE, _ESCAPE)
)
_MAX_BRANCHES = 128


class _NotSplittableError(Exception):
    """A schema cannot be expressed as a simple union of types."""


def split_by_type(schema: Any, root: Schema) -> list[Schema]:
    """Split a schema into an equivalent union of single-type schemas, or else return []."""
    try:
        return _split(schema, root, count())
    except _NotSplittableError:
        return []


def _split(schema: Any, root: Schema, branches: Iterator[int]) -> list[Schema]:
    if next(branches) > _MAX_BRANCHES or not (isinstance(schema, dict) or schema is True):
        raise _NotSplittableError
    keywords = constraints(resolve_schema(schema, root))
    union = next((key for key in ("anyOf", "oneOf") if key in keywords), None)
    if union is None:
        return [*_split_keywords(keywords)]
    if not isinstance(parts := keywords.pop(union), list):
        raise _NotSplittableError
    options = [
        option
        for part in parts
        for option in _split(keywords | {"allOf": [part]} if keywords else part, root, branches)
    ]
    kinds = [option["type"].replace("integer", "number") for option in options]
    overlapping = [each for each, kind in zip(options, kinds, strict=True) if kinds.count(kind) > 1]
    if union == "oneOf" and not all("enum" in each for each in overlapping):
        raise _NotSplittableError
    return options


def _split_keywords(keywords: Schema) -> Iterator[Schema]:
    declared = keywords.get("type", [kind for kind in _KEYWORDS_BY_TYPE if kind != "integer"])
    kinds = [*map(str, declared if isinstance(declared, list) else [declared])]
    listed = [keywords["const"]] if "const" in keywords else keywords.get("enum", [])
    known = keywords.keys() <= _KNOWN_KEYWORDS and set(kinds) <= _KEYWORDS_BY_TYPE.keys()
    if not known or not isinstance(listed, list) or keywords.keys() >= {"const", "enum"}:
        raise _NotSplittableError
    for kind in dict.fromkeys(kinds):
        option = {"type": kind} | {
            key: keywords[key] for key in keywords if key in _KEYWORDS_BY_TYPE[kind]
        }
        if not keywords.keys() & {"enum", "const"}:
            yield option
        elif values := [each for each in listed if _has_type(each, kind)]:
            yield option | {"enum": values}


@dataclass(frozen=True)
class TaggedValue:
    """The forms that one tagged argument may take, and their conversion to JSON."""

    options: list[Schema]
    """One schema for each allowed type. If there are none, the value is written as JSON."""
    python_types: frozenset[str]
    """The JSON types that the model's template writes as Python literals."""

    @classmethod
    def of(cls, schema: Any, root: Schema, python_types: frozenset[str]) -> "TaggedValue":
        options = split_by_type(schema, root)
        strings = [each for each in options if each["type"] == "string"]
        return cls([] if None in map(string_patterns, strings) else options, python_types)

    def with_label(self, label: str, tags: ArgumentTags) -> "TaggedValue":
        """Return the forms that are left once the opening tag has stated the value's type."""
        kinds = {kind for kind, each in tags.type_labels if each == label}
        kinds |= {"integer"} if "number" in kinds else {"number"} if "integer" in kinds else set()
        return replace(self, options=[each for each in self.options if each["type"] in kinds])

    @cached_property
    def strings(self) -> list[Schema]:
        return [each for each in self.options if each["type"] == "string"]

    @cached_property
    def non_strings(self) -> list[Schema]:
        return [each for each in self.options if each["type"] != "string"]

    @cached_property
    def allows_any_string(self) -> bool:
        return {"type": "string"} in self.strings

    @cached_property
    def brackets(self) -> bytes:
        """The first bytes that mark the value as an array or an object, rather than a string."""
        return b"".join(
            _BRACKETS.get(each["type"], b"")
            for each in self.non_strings
            if len(each) > 1 or not self.allows_any_string
        )

    @cached_property
    def constants(self) -> dict[bytes, bytes]:
        """The allowed spellings of true, false and null, each mapped to its JSON."""
        constants = {}
        for python, constant in PYTHON_CONSTANTS.items():
            if self._allows(value := json.loads(constant)):
                constants[constant] = constant
                if not self.strings or _type_of(value) in self.python_types:
                    constants[python] = constant
        return constants

    def text_as_json(self, text: bytes) -> bytes:
        """Convert a value to JSON. It is a string unless it parses as another allowed type."""
        if constant := self.constants.get(text):
            return constant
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
            for each in self.non_strings
        )


@dataclass
class TagTree:
    """A value in a syntax that writes arrays and objects as nested tags."""

    text: bytes = b""
    children: list[tuple[str, "TagTree"]] = field(default_factory=list)

    def as_json(self, schema: Any, root: Schema, item_key: str) -> bytes:
        """Convert the value to JSON. The tags have no types, so the schema decides them."""
        value = TaggedValue.of(schema, root, frozenset())
        options = {each["type"]: each for each in reversed(value.options)}
        if not value.options:
            return self.text
        if not self.children and (self.text or value.strings):
            return value.text_as_json(self.text)
        if not self.children and "null" in options:
            return b"null"
        if "array" in options and all(key == item_key for key, _ in self.children):
            items = options["array"].get("items", True)
            values = [child.as_json(items, root, item_key) for _, child in self.children]
            return b"[%b]" % b", ".join(values)
        objects = [each for each in value.options if each["type"] == "object"]
        members = [
            msgspec.json.encode(key)
            + b": "
            + child.as_json(_member_schema(objects, key), root, item_key)
            for key, child in self.children
        ]
        return b"{%b}" % b", ".join(members)


def _member_schema(objects: list[Schema], key: str) -> Any:
    """Return the schema of one member of an object that matches any of these schemas."""
    listed = [each["properties"][key] for each in objects if key in each.get("properties", {})]
    schemas = listed or [each.get("additionalProperties", True) for each in objects] or [True]
    return schemas[0] if len(schemas) == 1 else {"anyOf": [s for s in schemas if s is not False]}


def python_as_json(literal: bytes) -> bytes:
    """Convert a Python list or dict to JSON. Only strings, True, False and None differ."""

    def as_json(found: re.Match[bytes]) -> bytes:
        if constant := PYTHON_CONSTANTS.get(found[0]):
            return constant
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


# Regular expressions for JSON Schema's string formats.
_DATE = (
    "[0-9]{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])"
    "|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)|02-(?:0[1-9]|[12][0-9]))"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[A-Za-z0-9!#$%&'*+\/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_URI_TEXT = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _ipv6_groups(limit: int) -> str:
    """Return a pattern for up to `limit` groups of an IPv6 address."""
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{limit - 1}}})?" if limit else ""


_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}",
        *(f"{_ipv6_groups(n)}::{_ipv6_groups(7 - n)}" for n in range(8)),
    ]
)
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)


def string_patterns(schema: Schema) -> list[str] | None:
    """Translate a string's schema to regular expressions, for a string that is written unquoted.

    The whole string must match each of them. Return None if a keyword cannot be translated.
    """
    min_length, max_length = schema.get("minLength", 0), schema.get("maxLength")
    if not all(type(each) is int and each >= 0 for each in (min_length, max_length or 0)):
        return None
    patterns: list[str | None] = [
        f"(?s:.{{{min_length},{'' if max_length is None else max_length}}})"
    ]
    if "enum" in schema:
        patterns.append(any_of(schema["enum"]))
    if "format" in schema:
        patterns.append(_FORMAT_PATTERNS.get(str(schema["format"])))
    if "pattern" in schema:
        patterns.append(_as_full_match(schema["pattern"]))
    return None if None in patterns else [*filter(None, patterns)]


def _as_full_match(pattern: object) -> str | None:
    """Adapt a schema's `pattern`, which matches anywhere unless anchored, to a full match."""
    from llguidance import regex_to_lark

    if not isinstance(pattern, str):
        return None
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if depth < 0:
            return None
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    # To llguidance, an anchor means only the edge of the expression that contains it.
    expression = "|".join(
        f"{'' if '^' in each else '(?s:.*)'}{''.join(each)}{'' if '$' in each else '(?s:.*)'}"
        for each in branches
    )
    return regex_to_lark(expression, "dw")
