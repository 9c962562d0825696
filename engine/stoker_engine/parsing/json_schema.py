"""Validates and normalises JSON schemas, and resolves their references."""

import re
from types import NoneType
from typing import Any
from urllib.parse import unquote

import msgspec

from stoker_protocol.errors import InvalidRequestError, RequestTooLargeError
from stoker_protocol.formats import GRAMMAR_KEYWORD, Schema

DEFINITIONS = ("$defs", "definitions")
NAMED_CHILDREN = (*DEFINITIONS, "properties", "patternProperties")
"""The keywords whose value maps names to subschemas."""
CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
"""The keywords whose value is a subschema or a list of subschemas."""
NUMBER_KEYWORDS = frozenset(
    end + of for end in ("min", "max") for of in ("imum", "Length", "Items", "Properties")
)
MAX_VALUES = 200_000
"""The limit for one schema, for all of a request's tools, or for its template variables."""

# Any other keyword is an annotation.
_CONSTRAINT_KEYWORD = re.compile(
    r"\$(dynamic)?[rR]ef|type|enum|const|format|pattern|required|items|not|if|contains|multipleOf"
    r"|(all|any|one)Of|uniqueItems|prefixItems|propertyNames|dependen\w+|unevaluated\w+"
    r"|(min|max|exclusiveM)\w+|(additional|pattern)?[pP]roperties"
    f"|{GRAMMAR_KEYWORD}"
)
_MAX_REFERENCE_CHAIN = 32
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_TYPE_NAMES = {
    "bool": "boolean",
    "dict": "object",
    "float": "number",
    "int": "integer",
    "list": "array",
    "str": "string",
}


def check_json(values: dict[str, Any], param: str) -> None:
    """Reject values that MessagePack can carry but JSON cannot. `values` is keyed by path."""
    pending, count = list(values.items()), 0
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict | list):
            if (count := count + len(value)) > MAX_VALUES:
                message = f"`{param}` has more than the limit of {MAX_VALUES} values"
                raise RequestTooLargeError(message, param=param, limit=MAX_VALUES)
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) not in (str, int):
                    raise _not_json_error(path, f"a key of the type {type(key).__name__}")
                pending.append((f"{path}.{key!s:.64}", each))
        elif not isinstance(value, str | int | float | NoneType):
            raise _not_json_error(path, f"a value of the type {type(value).__name__}")


def _not_json_error(path: str, what: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{path}` has {what}, which JSON cannot hold", param=path)


def normalise_schema(schema: Schema | list[None]) -> Schema:
    """Undo the quirks of clients' serialisers in a schema that has passed `check_json`.

    Integer keys become strings, as in JSON. Empty containers get the right type: PHP and Lua write
    an empty map and an empty list alike, and Go writes either as null. Schemas made for Gemini have
    types in capitals and numbers as strings, and hand-written ones use Python's type names.
    """
    result: Schema = _fix_quirks(msgspec.json.decode(msgspec.json.encode(schema)))
    return result


def _fix_quirks(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return {} if schema == [] else schema
    result = {}
    for key, value in schema.items():
        if value is None and key not in ("const", "default"):
            continue
        if key == "required" and isinstance(value, bool):  # Draft 3 has this in the property.
            continue
        if key in NAMED_CHILDREN and (value == [] or isinstance(value, dict)):
            value = {name: _fix_quirks(each) for name, each in dict(value).items()}
        elif key in ("required", "prefixItems") and value == {}:
            value = []
        elif key in CHILDREN and isinstance(value, list) and value:
            value = [*map(_fix_quirks, value)]
        elif key in ("items", "additionalProperties", "propertyNames"):
            value = _fix_quirks(value)
        elif key == "type" and isinstance(value, str):
            value = _TYPE_NAMES.get(value.lower(), value.lower())
        elif key in NUMBER_KEYWORDS and isinstance(value, str) and _INTEGER.fullmatch(value):
            value = int(value)
        result[key] = value
    return result


def constraints(schema: Any) -> Schema:
    """Return the keywords of a schema that restrict values, without its annotations."""
    keywords = schema if isinstance(schema, dict) else {}
    return {key: value for key, value in keywords.items() if _CONSTRAINT_KEYWORD.fullmatch(key)}


def resolve_schema(schema: Any, root: Schema) -> Any:
    """Inline a schema's `$ref` or single-element `allOf`, unless keywords would conflict."""
    for _ in range(_MAX_REFERENCE_CHAIN):
        if not isinstance(schema, dict):
            break
        if "$ref" in schema:
            key, target = "$ref", resolve_pointer(schema["$ref"], root)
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


def resolve_pointer(reference: Any, root: Schema) -> Any:
    """Return the part of `root` that a JSON pointer refers to, or None."""
    first, *steps = unquote(str(reference)).split("/")
    found: Any = root if first == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(at): each for at, each in enumerate(found)}
        found = found.get(unescape_pointer(step)) if isinstance(found, dict) else None
    return found


def unescape_pointer(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")
