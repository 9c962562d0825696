"""Reads `--schema`. JSON Schema skips a keyword that it does not know, so a slip is caught here."""

import difflib
import json
from typing import Any

from stoker.config import normalize, paths
from stoker.config.normalize import suggestion
from stoker_protocol.errors import ConfigError

_WRAPPERS = ("json_schema", "schema")
_SHORTENED = {"min": "minimum", "max": "maximum"}
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_NAME_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_KEYWORDS = {
    *(*_HOLD_SCHEMAS, *_NAME_SCHEMAS, "$ref", "type", "enum", "const", "required", "dependencies"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "uniqueItems"),
    *("minContains", "maxContains", "minProperties", "maxProperties", "dependentRequired"),
}


def read_format(source: str) -> dict[str, Any]:
    """The `response_format` for a schema's file, or for its text."""
    if source.lstrip().startswith("{"):
        origin = "--schema"
        try:
            schema = json.loads(source)
        except (ValueError, RecursionError) as cause:
            raise ConfigError(f"--schema is not valid JSON: {cause}") from None
    else:
        origin = str(path := paths.absolute(source))
        schema = normalize.parse_file(path, "JSON", json.loads)
    # Read as a schema, what OpenAI's API wraps one in would allow any answer.
    for wrapper in _WRAPPERS:
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    if not isinstance(schema, dict):
        raise ConfigError(f"{origin} is no JSON Schema, as it is not an object")
    _check_spelling(schema, origin, "$")
    if schema and not schema.keys() & _KEYWORDS:
        wrappers = (suggestion(key, _WRAPPERS) for key in schema)
        advice = next(filter(None, wrappers), "Give it a `type`.")
        raise ConfigError(f"{origin} has no JSON Schema keyword, so it allows anything. {advice}")
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _check_spelling(schema: object, origin: str, place: str) -> None:
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            _check_spelling(each, origin, f"{place}[{index}]")
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _HOLD_SCHEMAS:
            _check_spelling(value, origin, f"{place}.{key}")
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            for name, each in value.items():
                _check_spelling(each, origin, f"{place}.{key}.{name}")
        elif meant := _meant_by(key):
            problem = f"there is no keyword `{key}` at `{place}`. Did you mean `{meant}`?"
            raise ConfigError(f"In {origin}: {problem}")


def _meant_by(key: str) -> str | None:
    """A key that is like no keyword is an annotation, as is one that begins with `x-`."""
    if key in _KEYWORDS or key.startswith("x-"):
        return None
    by_lower = {each.lower(): each for each in _KEYWORDS if abs(len(each) - len(key)) <= 2}
    close = difflib.get_close_matches(key.lower(), by_lower, n=1, cutoff=0.75)
    return by_lower[close[0]] if close else _SHORTENED.get(key)
