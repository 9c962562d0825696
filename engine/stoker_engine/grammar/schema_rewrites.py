"""Rewrites JSON schemas into forms that llguidance can compile. No rewrite allows more values."""

import re
from typing import Any
from urllib.parse import unquote

import msgspec

from stoker_engine.parsing.json_schema import (
    CHILDREN,
    DEFINITIONS,
    NAMED_CHILDREN,
    resolved,
    unescape_pointer,
)
from stoker_protocol.formats import Schema

_REFERENCE = re.compile(rb'(?<!\\)"\$ref":("#(?:[^"\\]|\\.)*+")')
_LONGEST_LITERAL = 128
_LARGEST = 2**53
_HINTS = ("binary", "double", "file-path", "float", "int32", "int64", "password", "path")
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
# llguidance's own dates have a 29 February in every year.
_REAL_DAY = rf"^([1-9]\d\d\d-(0[13-9]|1[012]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_PATTERNS = {"date": _REAL_DAY, "date-time": _REAL_DAY, "uuid4": "^.{14}4.{4}[89ab]"}


def has_long_lexeme(value: Any) -> bool:
    """Whether one key or string of a schema could force a long text, as a pattern can."""
    if isinstance(value, list):
        return any(map(has_long_lexeme, value))
    if not isinstance(value, dict):
        return isinstance(value, str) and len(value) > _LONGEST_LITERAL
    if "patternProperties" in value:
        return True
    if "const" in value or "enum" in value:  # These hold data, in which no key is an annotation.
        listed = value.get("enum")
        data = [value.get("const"), *(listed if isinstance(listed, list) else [listed])]
        if any(len(msgspec.json.encode(each)) > _LONGEST_LITERAL for each in data):
            return True
    if isinstance(pattern := value.get("pattern"), str) and pattern not in _PATTERNS.values():
        return True
    return any(
        has_long_lexeme([key, each])
        for key, each in value.items()
        if not (key in ("description", "pattern") and isinstance(each, str))
    )


def enforceable(schema: Any, root: Schema | None = None) -> Any:
    if isinstance(schema, list):
        return [enforceable(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    root = root or schema
    schema = _with_plain_keys(dict(schema), root)
    for key, value in list(schema.items()):
        if key in NAMED_CHILDREN and isinstance(value, dict):
            schema[key] = {name: enforceable(each, root) for name, each in value.items()}
        elif key == "anyOf" and isinstance(value, list):  # Zod's `undefined` is `not: {}`.
            schema[key] = [enforceable(each, root) for each in value if each != {"not": {}}]
        elif key in CHILDREN:
            schema[key] = enforceable(value, root)
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            schema[key] = min(value, _LARGEST)
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            schema[key] = max(value, -_LARGEST)
        elif (key == "format" and value in _HINTS) or (key == "uniqueItems" and value is False):
            del schema[key]
        elif key == "format" and str(value) in _PATTERNS and "pattern" not in schema:
            schema |= {"format": value.removesuffix("4"), "pattern": _PATTERNS[value]}
    if isinstance(least := schema.get("minProperties"), int) and least > 1:
        # llguidance lets a key that is not listed come twice, and counts it twice.
        schema |= {"additionalProperties": False, "patternProperties": {}}
    return schema


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` that can be compiled by itself, with whatever it refers to."""
    text = msgspec.json.encode(schema)
    if schema is root or b'"$ref"' not in text:
        return schema
    if (definitions := _definitions_for(text, root)) is not None:
        return schema | definitions
    whole = msgspec.json.encode(schema | {"$defs": {"root": root}})
    return msgspec.json.decode(whole.replace(b'"$ref":"#', b'"$ref":"#/$defs/root'), type=Schema)


def _definitions_for(text: bytes, root: Schema) -> Schema | None:
    """Those that this JSON refers to, at any remove. None if it refers to something else."""
    found: dict[str, Schema] = {}
    texts = [text]
    while texts:
        for reference in _REFERENCE.findall(texts.pop()):
            key, _, path = msgspec.json.decode(reference, type=str)[2:].partition("/")
            if key not in DEFINITIONS or not isinstance(root.get(key), dict):
                return None
            name = unescape_pointer(unquote(path).partition("/")[0])
            if name in root[key] and name not in found.setdefault(key, {}):
                found[key][name] = root[key][name]
                texts.append(msgspec.json.encode(root[key][name]))
    return found


def _with_plain_keys(schema: Schema, root: Schema) -> Schema:
    """A map's `propertyNames`, as properties or as a pattern for them."""
    names = resolved(schema.get("propertyNames"), root)
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
        return schema
    rules = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    values = schema.get("additionalProperties", {})
    if rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        schema["properties"] = dict.fromkeys(map(str, rules["enum"]), values)
    elif rules.keys() == {"pattern"}:
        schema["patternProperties"] = {str(rules["pattern"]): values}
    elif rules:
        return schema
    del schema["propertyNames"]
    return schema | {"additionalProperties": False} if rules else schema
