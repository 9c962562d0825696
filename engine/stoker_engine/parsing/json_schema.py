"""Reads JSON schemas, and rewrites what llguidance lacks. No rewrite allows more than before."""

import re
from types import NoneType
from typing import Any
from urllib.parse import unquote

import msgspec

from stoker_protocol.errors import InvalidRequestError, RequestTooLargeError
from stoker_protocol.formats import Schema

DEFINITIONS = ("$defs", "definitions")
NAMED_CHILDREN = (*DEFINITIONS, "properties", "patternProperties")
CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
MAX_VALUES = 200_000
"""In one schema, in all of a request's tools, or in its template variables."""

# Any other keyword is an annotation.
_CONSTRAINING = re.compile(
    r"\$(dynamic)?[rR]ef|type|enum|const|format|pattern|required|items|not|if|contains|multipleOf"
    r"|(all|any|one)Of|uniqueItems|prefixItems|propertyNames|dependen\w+|unevaluated\w+"
    r"|(min|max|exclusiveM)\w+|(additional|pattern)?[pP]roperties"
)
_LONGEST_CHAIN = 32


def check_json(values: dict[str, Any], param: str) -> None:
    """Refuse values, given by their places, that MessagePack can carry and JSON cannot."""
    pending, count = list(values.items()), 0
    while pending:
        place, value = pending.pop()
        if isinstance(value, dict | list):
            if (count := count + len(value)) > MAX_VALUES:
                message = f"`{param}` has more than the limit of {MAX_VALUES} values"
                raise RequestTooLargeError(message, param=param, limit=MAX_VALUES)
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) not in (str, int):
                    raise _not_json(place, f"a key of the type {type(key).__name__}")
                pending.append((f"{place}.{key!s:.64}", each))
        elif not isinstance(value, str | int | float | NoneType):
            raise _not_json(place, f"a value of the type {type(value).__name__}")


def _not_json(place: str, what: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{place}` has {what}, which JSON cannot hold", param=place)


def normalised(schema: Schema | list[None]) -> Schema:
    """The schema as its author meant it. It must have passed `check_json`.

    Integer keys become strings, as in JSON. PHP and Lua write an empty map and an empty list
    alike, and Go writes either as null.
    """
    result: Schema = _with_empty_containers(msgspec.json.decode(msgspec.json.encode(schema)))
    return result


def _with_empty_containers(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return {} if schema == [] else schema
    result = {}
    for key, value in schema.items():
        if value is None and key not in ("const", "default"):
            continue
        if key in NAMED_CHILDREN and (value == [] or isinstance(value, dict)):
            value = {name: _with_empty_containers(each) for name, each in dict(value).items()}
        elif key in ("required", "prefixItems") and value == {}:
            value = []
        elif key in CHILDREN and isinstance(value, list) and value:
            value = [*map(_with_empty_containers, value)]
        elif key in ("items", "additionalProperties", "propertyNames"):
            value = _with_empty_containers(value)
        result[key] = value
    return result


def constraints(schema: Any) -> Schema:
    given = schema if isinstance(schema, dict) else {}
    return {key: value for key, value in given.items() if _CONSTRAINING.fullmatch(key)}


def resolved(schema: Any, root: Schema) -> Any:
    """The schema with its `$ref`, or an `allOf` of one, replaced by what that stands for."""
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(schema, dict):
            break
        if "$ref" in schema:
            key, target = "$ref", target_of(schema["$ref"], root)
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            key, target = "allOf", parts[0]
        else:
            break
        rest = {name: value for name, value in schema.items() if name != key}
        if not isinstance(target, dict) or any(
            target.get(name, value) != value for name, value in constraints(rest).items()
        ):
            break
        schema = target | rest
    return schema


def target_of(reference: Any, root: Schema) -> Any:
    """What a JSON pointer into `root` refers to, or None."""
    first, *steps = unquote(str(reference)).split("/")
    found: Any = root if first == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(at): each for at, each in enumerate(found)}
        found = found.get(unescape_pointer(step)) if isinstance(found, dict) else None
    return found


def unescape_pointer(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")
