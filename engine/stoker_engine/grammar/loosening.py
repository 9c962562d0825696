"""Loosens the schema of a function that is not `strict` until a grammar can hold it.

Only the grammar changes. The prompt still shows the model the schema as it was given.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from stoker_engine.grammar.schema_rewrites import standing_alone
from stoker_engine.grammar.sources import MAX_BYTES
from stoker_engine.grammar.tool_calls import MOST_TRACKED, entangled
from stoker_engine.parsing.json_schema import (
    CHILDREN,
    DEFINITIONS,
    NAMED_CHILDREN,
    constraints,
    resolved,
    target_of,
)
from stoker_engine.parsing.tagged_values import options_of
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Schema

Compiles = Callable[[Schema], bool]

_COUNTS = {f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties")}
_NUMBERS = {*_COUNTS, "minimum", "maximum"}
_LISTS = {"enum", "anyOf", "allOf", "oneOf"}
_UNIONS = ("allOf", "anyOf", "oneOf")


def loosened(schema: Schema, place: str, compiles: Compiles, *, tagged: bool) -> Schema:
    """Drop the keywords that cannot be enforced, then the rules of arguments that still fail."""
    if len(msgspec.json.encode(schema)) > MAX_BYTES:
        return types_only(schema)
    if not compiles(schema):
        supported = cache(lambda text: compiles(msgspec.json.decode(text)))
        schema = _without_unsupported(schema, schema, place, supported)
    if tagged and entangled(schema):
        schema = _as_listing(schema)
    properties = {
        key: each
        if not isinstance(each, dict) or compiles(standing_alone(each, schema))
        else _type_only(each, schema)
        for key, each in schema.get("properties", {}).items()
    }
    schema = schema | {"properties": properties} if properties else schema
    return schema if compiles(schema) else types_only(schema)


def types_only(schema: Schema) -> Schema:
    """Its arguments' names and types, and which of them are required."""
    listing = _as_listing(schema)
    properties = {key: _type_only(each, schema) for key, each in listing["properties"].items()}
    rest = listing["additionalProperties"] is not False
    kept = {"type": "object", "required": listing["required"]}
    return kept | {"properties": properties, "additionalProperties": rest}


def _type_only(schema: Any, root: Schema) -> Any:
    kinds = sorted({option["type"] for option in options_of(schema, root)})
    return {"type": kinds} if kinds else schema is not False


def _without_unsupported(
    schema: Any, root: Schema, place: str, supported: Callable[[bytes], bool]
) -> Any:
    def inner(each: Any, at: str) -> Any:
        return _without_unsupported(each, root, at, supported)

    if isinstance(schema, list):
        return [inner(each, f"{place}[{at}]") for at, each in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    kept: Schema = {}
    rules = constraints(schema)
    for key, value in schema.items():
        _check_type(key, value, place)
        if key in NAMED_CHILDREN and isinstance(value, dict):
            kept[key] = {name: inner(each, f"{place}.{key}.{name}") for name, each in value.items()}
        elif key in CHILDREN:
            as_any_of = key == "oneOf" and "anyOf" not in schema
            kept["anyOf" if as_any_of else key] = inner(value, f"{place}.{key}")
        elif key == "$ref":
            kept |= {key: value} if target_of(value, root) is not None else {}
        elif key in rules or key in ("then", "else"):
            alone = {"type": "string"} if key == "pattern" else {}
            kept |= {key: value} if supported(msgspec.json.encode(alone | {key: value})) else {}
    if isinstance(keys := kept.get("patternProperties"), dict) and not supported(
        msgspec.json.encode({"patternProperties": dict.fromkeys(keys, True)})
    ):
        # The keys that these patterns allowed must stay allowed.
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)
    return kept


def _check_type(key: str, value: object, place: str) -> None:
    """A schema that is malformed is a mistake to report, and no rule to loosen."""
    for keys, kind, name in ((_NUMBERS, int | float, "number"), (_LISTS, list, "list")):
        if key in keys and not isinstance(value, kind):
            message = f"`{place}` is no valid schema: `{key}` must be a {name}"
            raise InvalidRequestError(message, param=place)


def _as_listing(root: Schema) -> Schema:
    """Every argument that any of its branches has, with no rule that relates one to another."""
    schema = resolved(root, root)
    unions = [schema[key] for key in _UNIONS if isinstance(schema.get(key), list)]
    branches = [schema, *(resolved(each, root) for union in unions for each in union)]
    found: dict[str, list[Any]] = {}
    for branch in branches:
        if isinstance(listed := constraints(branch).get("properties"), dict):
            for key, each in listed.items():
                found.setdefault(key, []).append(each)
    properties = {
        key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in found.items()
    }
    given = schema.get("required")
    required = [*map(str, given if isinstance(given, list) else [])]
    properties |= {key: True for key in required if properties.get(key, False) is False}
    rest = "patternProperties" in schema or schema.get("additionalProperties", not found)
    listing = {"type": "object", "properties": properties, "required": required[:MOST_TRACKED]}
    return listing | {"additionalProperties": rest} | {k: root[k] for k in DEFINITIONS if k in root}
