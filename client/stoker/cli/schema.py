"""Reads the `--schema` flag, and rejects misspelt keywords.

JSON Schema ignores a keyword that it does not know, so a typo would silently drop a constraint.
"""

import difflib
import json
from typing import Any

from stoker.config import paths
from stoker.config.normalize import parse_file, suggest_name
from stoker_protocol.errors import ConfigError

_OPENAI_WRAPPERS = ("json_schema", "schema")
_ABBREVIATIONS = {"min": "minimum", "max": "maximum"}
_SUBSCHEMA_KEYWORDS = {
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
"""The keywords whose value is a schema, or a list of schemas."""
_MAPPING_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
"""The keywords whose value maps the user's own names to schemas."""
_KEYWORDS = {
    *_SUBSCHEMA_KEYWORDS,
    *_MAPPING_KEYWORDS,
    *("$ref", "type", "enum", "const", "required", "dependencies"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "uniqueItems"),
    *("minContains", "maxContains", "minProperties", "maxProperties", "dependentRequired"),
}


def read_response_format(source: str) -> dict[str, Any]:
    """Return the `response_format` for a schema, given as a file name or as JSON text."""
    if source.lstrip().startswith("{"):
        origin = "--schema"
        try:
            schema = json.loads(source)
        except (ValueError, RecursionError) as cause:
            raise ConfigError(f"--schema is not valid JSON: {cause}") from None
    else:
        origin = str(path := paths.absolute(source))
        schema = parse_file(path, "JSON", json.loads)
    # Unwrap OpenAI's `response_format` object, which as a schema would allow any answer.
    for wrapper in _OPENAI_WRAPPERS:
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    if not isinstance(schema, dict):
        raise ConfigError(f"{origin} is not a JSON Schema, because it is not an object")
    _check_spelling(schema, origin, "$")
    if schema and not schema.keys() & _KEYWORDS:
        suggestions = (suggest_name(key, _OPENAI_WRAPPERS) for key in schema)
        advice = next(filter(None, suggestions), "Give it a `type`.")
        raise ConfigError(f"{origin} has no JSON Schema keyword, so it allows anything. {advice}")
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _check_spelling(schema: object, origin: str, path: str) -> None:
    if isinstance(schema, list):
        for index, subschema in enumerate(schema):
            _check_spelling(subschema, origin, f"{path}[{index}]")
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _SUBSCHEMA_KEYWORDS:
            _check_spelling(value, origin, f"{path}.{key}")
        elif key in _MAPPING_KEYWORDS and isinstance(value, dict):
            for name, subschema in value.items():
                _check_spelling(subschema, origin, f"{path}.{key}.{name}")
        elif intended := _intended_keyword(key):
            problem = f"there is no keyword `{key}` at `{path}`. Did you mean `{intended}`?"
            raise ConfigError(f"In {origin}: {problem}")


def _intended_keyword(key: str) -> str | None:
    """Return the keyword that `key` misspells. Other keys, and all `x-` keys, are annotations."""
    if key in _KEYWORDS or key.startswith("x-"):
        return None
    by_lowercase = {word.lower(): word for word in _KEYWORDS if abs(len(word) - len(key)) <= 2}
    close = difflib.get_close_matches(key.lower(), by_lowercase, n=1, cutoff=0.75)
    return by_lowercase[close[0]] if close else _ABBREVIATIONS.get(key)
