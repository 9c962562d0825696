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
_REFERENCE = re.compile(rb'(?<!\\)"\$ref":("#(?:[^"\\]|\\.)*+")')
_LONGEST_CHAIN = 32
_LONGEST_LITERAL = 128
_LARGEST = 2**53
_HINTS = ("binary", "double", "file-path", "float", "int32", "int64", "password", "path")
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
# llguidance's own dates have a 29 February in every year.
_REAL_DAY = rf"^([1-9]\d\d\d-(0[13-9]|1[012]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_PATTERNS = {"date": _REAL_DAY, "date-time": _REAL_DAY, "uuid4": "^.{14}4.{4}[89ab]"}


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
        found = found.get(_unescaped(step)) if isinstance(found, dict) else None
    return found


def _unescaped(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")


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
            name = _unescaped(unquote(path).partition("/")[0])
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
