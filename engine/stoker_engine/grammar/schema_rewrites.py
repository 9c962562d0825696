"""Rewrites JSON schemas into forms that llguidance can compile. No rewrite allows more values."""

import re
from typing import Any
from urllib.parse import unquote

import msgspec

from stoker_engine.parsing.json_schema import (
    CHILDREN,
    DEFINITIONS,
    NAMED_CHILDREN,
    resolve_schema,
    unescape_pointer,
)
from stoker_protocol.formats import Schema

_REFERENCE = re.compile(rb'(?<!\\)"\$ref":("#(?:[^"\\]|\\.)*+")')
_MAX_LITERAL_LENGTH = 128
_MAX_SAFE_INTEGER = 2**53
_ANNOTATION_FORMATS = (
    "binary",
    "double",
    "file-path",
    "float",
    "int32",
    "int64",
    "password",
    "path",
)
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
# llguidance's own date format allows 29 February in every year.
_VALID_DATE = rf"^([1-9]\d\d\d-(0[13-9]|1[012]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_FORMAT_PATTERNS = {"date": _VALID_DATE, "date-time": _VALID_DATE, "uuid4": "^.{14}4.{4}[89ab]"}


def has_long_lexeme(value: Any) -> bool:
    """Whether a key, literal or pattern in a schema could force a long run of text."""
    if isinstance(value, list):
        return any(map(has_long_lexeme, value))
    if not isinstance(value, dict):
        return isinstance(value, str) and len(value) > _MAX_LITERAL_LENGTH
    if "patternProperties" in value:
        return True
    # These hold data, so a `description` key in them counts too.
    if "const" in value or "enum" in value:
        listed = value.get("enum")
        data = [value.get("const"), *(listed if isinstance(listed, list) else [listed])]
        if any(len(msgspec.json.encode(each)) > _MAX_LITERAL_LENGTH for each in data):
            return True
    if (
        isinstance(pattern := value.get("pattern"), str)
        and pattern not in _FORMAT_PATTERNS.values()
    ):
        return True
    return any(
        has_long_lexeme([key, each])
        for key, each in value.items()
        if not (key in ("description", "pattern") and isinstance(each, str))
    )


def rewrite_for_llguidance(schema: Any, root: Schema | None = None) -> Any:
    """Rewrite the keywords that llguidance does not support, or does not enforce exactly."""
    if isinstance(schema, list):
        return [rewrite_for_llguidance(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    root = root or schema
    schema = _rewrite_property_names(dict(schema), root)
    for key, value in list(schema.items()):
        if key in NAMED_CHILDREN and isinstance(value, dict):
            schema[key] = {name: rewrite_for_llguidance(each, root) for name, each in value.items()}
        elif key == "anyOf" and isinstance(value, list):  # Zod's `undefined` is `not: {}`.
            schema[key] = [
                rewrite_for_llguidance(each, root) for each in value if each != {"not": {}}
            ]
        elif key in CHILDREN:
            schema[key] = rewrite_for_llguidance(value, root)
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            schema[key] = min(value, _MAX_SAFE_INTEGER)
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            schema[key] = max(value, -_MAX_SAFE_INTEGER)
        elif (key == "format" and value in _ANNOTATION_FORMATS) or (
            key == "uniqueItems" and value is False
        ):
            del schema[key]
        elif key == "format" and str(value) in _FORMAT_PATTERNS and "pattern" not in schema:
            schema |= {"format": value.removesuffix("4"), "pattern": _FORMAT_PATTERNS[value]}
    if isinstance(min_properties := schema.get("minProperties"), int) and min_properties > 1:
        # llguidance allows an unlisted key to repeat, and counts each repetition as a property.
        schema |= {"additionalProperties": False, "patternProperties": {}}
    return schema


def standalone_schema(schema: Schema, root: Schema) -> Schema:
    """Add to a subschema of `root` whatever it refers to, so that it can be compiled alone."""
    text = msgspec.json.encode(schema)
    if schema is root or b'"$ref"' not in text:
        return schema
    if (definitions := _definitions_for(text, root)) is not None:
        return schema | definitions
    nested = msgspec.json.encode(schema | {"$defs": {"root": root}})
    return msgspec.json.decode(nested.replace(b'"$ref":"#', b'"$ref":"#/$defs/root'), type=Schema)


def _definitions_for(text: bytes, root: Schema) -> Schema | None:
    """Collect the definitions that this JSON refers to, directly or indirectly.

    Return None if a reference points outside the definitions.
    """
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


def _rewrite_property_names(schema: Schema, root: Schema) -> Schema:
    """Rewrite `propertyNames` as `properties` or `patternProperties`, where that is possible."""
    names = resolve_schema(schema.get("propertyNames"), root)
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
        return schema
    keywords = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    values = schema.get("additionalProperties", {})
    if keywords.keys() == {"enum"} and isinstance(keywords["enum"], list):
        schema["properties"] = dict.fromkeys(map(str, keywords["enum"]), values)
    elif keywords.keys() == {"pattern"}:
        schema["patternProperties"] = {str(keywords["pattern"]): values}
    elif keywords:
        return schema
    del schema["propertyNames"]
    return schema | {"additionalProperties": False} if keywords else schema
