"""Rewrites what schema generators emit and llguidance lacks. No rewrite allows more than before."""

from typing import Any

import msgspec

from stoker_protocol.formats import Schema

DEFINITIONS = ("$defs", "definitions")
NAMED_CHILDREN = (*DEFINITIONS, "properties", "patternProperties")
CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")

_LARGEST = 2**53
_HINTS = ("binary", "double", "file-path", "float", "int32", "int64", "password", "path")
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
# llguidance's own dates have a 29 February in every year.
_REAL_DAY = rf"^([1-9]\d\d\d-(0[13-9]|1[012]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_PATTERNS = {"date": _REAL_DAY, "date-time": _REAL_DAY, "uuid4": "^.{14}4.{4}[89ab]"}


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


def resolved(schema: Any, root: Schema) -> Any:
    """What a plain reference points at, as Pydantic and msgspec write for an enum."""
    if isinstance(schema, dict) and isinstance(named := root.get("$defs"), dict):
        return named.get(str(schema.get("$ref")).removeprefix("#/$defs/"), schema)
    return schema


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` that can be compiled by itself, with whatever it refers to."""
    text = msgspec.json.encode(schema)
    if schema is root or b'"$ref"' not in text:
        return schema
    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    text += msgspec.json.encode(definitions)
    if text.count(b'"$ref":"#') == sum(
        text.count(b'"$ref":"#/%b/' % k.encode()) for k in DEFINITIONS
    ):
        return schema | definitions
    whole = msgspec.json.encode(schema | {"$defs": {"root": root}})
    return msgspec.json.decode(whole.replace(b'"$ref":"#', b'"$ref":"#/$defs/root'), type=Schema)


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
