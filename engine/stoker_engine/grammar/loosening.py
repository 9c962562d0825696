"""Loosens the schemas of functions that are not `strict`, until a grammar can enforce them.

Only the grammar changes. The prompt still shows the model the original schema.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import msgspec

from stoker_engine.grammar.compiler import compiles
from stoker_engine.grammar.schema_rewrites import standalone_schema
from stoker_engine.grammar.sources import MAX_BYTES
from stoker_engine.grammar.tool_calls import MAX_TRACKED_KEYS, arguments_schema, why_not_separable
from stoker_engine.parsing.json_schema import (
    CHILDREN,
    DEFINITIONS,
    NAMED_CHILDREN,
    NUMBER_KEYWORDS,
    constraints,
    resolve_pointer,
    resolve_schema,
)
from stoker_engine.parsing.tagged_values import split_by_type
from stoker_engine.parsing.tool_parser import ARGUMENT_KEY
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, Schema

# To count a string's characters, llguidance adds lexer states for each one. That makes every token
# several times slower, and fails the answer after some 40,000 characters.
_MAX_COUNTED = 4096

_LIST_KEYWORDS = {"enum", "anyOf", "allOf", "oneOf"}
_UNIONS = ("allOf", "anyOf", "oneOf")


def schema_candidates(
    functions: list[Function],
    params: dict[str, str],
    is_enforceable: Callable[[str, Schema], bool],
    *,
    tagged: bool,
) -> Iterator[dict[str, Schema]]:
    """Yield the functions' schemas in progressively looser forms. Strict ones never change.

    `is_enforceable` checks one function alone, so that its faults do not loosen the others.
    """

    def loosen(name: str) -> Schema:
        schema: Schema = relaxed[name]
        if is_enforceable(name, schema):
            return schema
        schema = _loosen_schema(schema, params[name], tagged=tagged)
        return schema if is_enforceable(name, schema) else _types_only(schema)

    exact = {each.name: arguments_schema(each, params[each.name]) for each in functions}
    relaxed = {f.name: _without_long_limits(exact[f.name]) for f in functions if not f.strict}
    yield exact | relaxed
    if relaxed:
        looser = {name: loosen(name) for name in relaxed}
        yield exact | looser
        # Each function can now be enforced, so together they must be past the limit of size.
        yield exact | {name: _types_only(schema) for name, schema in looser.items()}
        yield exact | {name: {"type": "object"} for name in looser}


def _without_long_limits(schema: Any) -> Any:
    """Drop each `maxLength` that is too long to count."""
    if isinstance(schema, list):
        return [*map(_without_long_limits, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in NAMED_CHILDREN and isinstance(value, dict):
            kept[key] = {name: _without_long_limits(each) for name, each in value.items()}
        elif key in CHILDREN:
            kept[key] = _without_long_limits(value)
        elif not (key == "maxLength" and isinstance(value, int | float) and value > _MAX_COUNTED):
            kept[key] = value
    return kept


def _loosen_schema(schema: Schema, param: str, *, tagged: bool) -> Schema:
    """Drop the keywords that cannot be enforced, then reduce failing arguments to their types."""
    if len(msgspec.json.encode(schema)) > MAX_BYTES:
        return _types_only(schema)
    supported = cache(lambda text: compiles(msgspec.json.decode(text)))
    schema = _without_unsupported(schema, schema, param, supported)
    if tagged and why_not_separable(schema):
        schema = _flatten(schema)
        # The model has no way to write some keys.
        writable = {k: v for k, v in schema["properties"].items() if re.fullmatch(ARGUMENT_KEY, k)}
        required = [key for key in schema["required"] if key in writable]
        schema |= {"properties": writable, "required": required}
    properties = {
        key: each
        if not isinstance(each, dict) or compiles(standalone_schema(each, schema))
        else _type_only(each, schema)
        for key, each in schema.get("properties", {}).items()
    }
    return schema | {"properties": properties} if properties else schema


def _types_only(schema: Schema) -> Schema:
    """Reduce a schema to its arguments' names and types, and the list of required ones."""
    flat = _flatten(schema)
    properties = {key: _type_only(each, schema) for key, each in flat["properties"].items()}
    additional = flat["additionalProperties"] is not False
    kept = {"type": "object", "required": flat["required"]}
    return kept | {"properties": properties, "additionalProperties": additional}


def _type_only(schema: Any, root: Schema) -> Any:
    types = sorted({option["type"] for option in split_by_type(schema, root)})
    return {"type": types} if types else schema is not False


def _without_unsupported(
    schema: Any, root: Schema, param: str, supported: Callable[[bytes], bool]
) -> Any:
    def recurse(each: Any, at: str) -> Any:
        return _without_unsupported(each, root, at, supported)

    if isinstance(schema, list):
        return [recurse(each, f"{param}[{at}]") for at, each in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    kept: Schema = {}
    keywords = constraints(schema)
    for key, value in schema.items():
        _check_type(key, value, param)
        if key in NAMED_CHILDREN and isinstance(value, dict):
            kept[key] = {
                name: recurse(each, f"{param}.{key}.{name}") for name, each in value.items()
            }
        elif key in CHILDREN:
            as_any_of = key == "oneOf" and "anyOf" not in schema
            kept["anyOf" if as_any_of else key] = recurse(value, f"{param}.{key}")
        elif key == "$ref":
            kept |= {key: value} if resolve_pointer(value, root) is not None else {}
        elif key in keywords or key in ("then", "else"):
            base = {"type": "string"} if key == "pattern" else {}
            kept |= {key: value} if supported(msgspec.json.encode(base | {key: value})) else {}
    if isinstance(keys := kept.get("patternProperties"), dict) and not supported(
        msgspec.json.encode({"patternProperties": dict.fromkeys(keys, True)})
    ):
        # The keys that these patterns allowed must stay allowed.
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)
    return kept


def _check_type(key: str, value: object, param: str) -> None:
    """Reject a malformed keyword. It is the client's mistake, and must not be dropped."""
    for keys, kind, name in (
        (NUMBER_KEYWORDS, int | float, "number"),
        (_LIST_KEYWORDS, list, "list"),
    ):
        if key in keys and not isinstance(value, kind):
            message = f"`{param}` is no valid schema: `{key}` must be a {name}"
            raise InvalidRequestError(message, param=param)


def _flatten(root: Schema) -> Schema:
    """Merge a schema's branches into one object schema whose arguments are independent."""
    schema = resolve_schema(root, root)
    unions = [schema[key] for key in _UNIONS if isinstance(schema.get(key), list)]
    branches = [schema, *(resolve_schema(each, root) for union in unions for each in union)]
    variants: dict[str, list[Any]] = {}
    for branch in branches:
        if isinstance(listed := constraints(branch).get("properties"), dict):
            for key, each in listed.items():
                variants.setdefault(key, []).append(each)
    properties = {
        key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in variants.items()
    }
    declared = schema.get("required")
    required = [*map(str, declared if isinstance(declared, list) else [])]
    properties |= {key: True for key in required if properties.get(key, False) is False}
    additional = "patternProperties" in schema or schema.get("additionalProperties", not variants)
    flat = {"type": "object", "properties": properties, "required": required[:MAX_TRACKED_KEYS]}
    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    return flat | {"additionalProperties": additional} | definitions
