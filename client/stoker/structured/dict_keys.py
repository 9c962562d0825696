"""Constrains a dict's keys in a JSON Schema, so that the model writes only keys that can be parsed.

A JSON key is always a string, so the schemas from msgspec and Pydantic do not constrain an `int` or
`UUID` key. This module turns each key type into `propertyNames`, as an enum or a pattern, which the
worker enforces.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

import msgspec
from msgspec import inspect as types

Schema = dict[str, Any]

_MAX_INTEGER = 10**18 - 1
_NUMBER = r"(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?"
_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([1-9][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]"
_ZONE = "(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])"
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-%s[0-9a-f]{3}-[0-9a-f]{12}"
_FORMATS = {
    "uuid": _UUID % ("[0-9a-f]", "[0-9a-f]"),
    **{f"uuid{version}": _UUID % (version, "[89ab]") for version in range(1, 9)},
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "partial-date-time": f"{_DATE}T{_TIME}",
    "time": _TIME + _ZONE,
    "partial-time": _TIME,
    "duration": "P([0-9]{1,6}D|([0-9]{1,6}D)?T[0-9]{1,5}[HMS])",
    "decimal": f"-?{_NUMBER}",
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def constrain_keys(kind: Any, schema: Schema) -> None:
    """Add `propertyNames` to each dict in the schema that msgspec made for `kind`."""
    visited = set()

    def visit(info: Any, part: Any) -> None:
        if not isinstance(part, dict) or isinstance(
            info := _without_metadata(info), types.CustomType
        ):
            return
        if reference := part.get("$ref"):
            if reference in visited:
                return
            visited.add(reference)
            part = schema["$defs"][reference.removeprefix("#/$defs/")]
        if hasattr(info, "key_type"):
            _set_property_names(part, _msgspec_key_schema(info.key_type))
        for child in _children(info, part):
            visit(*child)

    visit(types.type_info(kind), schema)


@cache
def pydantic_generator() -> type:
    """Return a Pydantic schema generator. Pydantic is optional, so it is imported only here."""
    base: Any = import_module("pydantic.json_schema").GenerateJsonSchema

    class KeySchemaGenerator(base):  # type: ignore[misc]
        """Adds `propertyNames` to the schema of each dict."""

        def dict_schema(self, core: Any) -> Schema:
            schema: Schema = super().dict_schema(core)
            if key := core.get("keys_schema"):
                for values in schema.pop("patternProperties", {}).values():
                    schema["additionalProperties"] = values
                _set_property_names(schema, self._key_schema(key))
            return schema

        frozendict_schema = ordered_dict_schema = counter_schema = dict_schema

        def _key_schema(self, core: Any) -> Schema:
            if core["type"] == "decimal":
                return {"format": "decimal"}
            if core["type"] in ("datetime", "time") and core.get("tz_constraint") == "naive":
                return {"format": "partial-time" if core["type"] == "time" else "partial-date-time"}
            return self._resolved(self.generate_inner(core))

        def _resolved(self, schema: Schema) -> Schema:
            if "anyOf" in schema:
                return {"anyOf": [*map(self._resolved, schema["anyOf"])]}
            return dict(self.resolve_ref_schema(schema))

    return KeySchemaGenerator


def _without_metadata(info: Any) -> Any:
    return _without_metadata(info.type) if isinstance(info, types.Metadata) else info


def _children(info: Any, schema: Schema) -> list[tuple[Any, Any]]:
    """Pair each type inside `info` with its part of `schema`."""
    if hasattr(info, "value_type"):
        return [(info.value_type, schema.get("additionalProperties"))]
    if hasattr(info, "item_type"):
        return [(info.item_type, schema.get("items"))]
    if hasattr(info, "fields") and "properties" in schema:
        return [(each.type, schema["properties"][each.encode_name]) for each in info.fields]
    if isinstance(info, types.UnionType):
        # msgspec puts a union's Structs last, and groups those that have tags.
        members = [each for each in map(_without_metadata, info.types) if each != types.NoneType()]
        members.sort(key=lambda each: isinstance(each, types.StructType) and not each.array_like)
        options = [leaf for each in schema["anyOf"] for leaf in each.get("anyOf", [each])]
        return [*zip(members, (o for o in options if o.get("type") != "null"), strict=False)]
    # A tuple, or a record that is written as an array, whose first item can be its tag.
    items = getattr(info, "item_types", None) or [f.type for f in getattr(info, "fields", ())]
    return [*zip(reversed(items), reversed(schema.get("prefixItems", ())), strict=False)]


def _msgspec_key_schema(info: Any) -> Schema:
    """The schema that a key's type would have as a value."""
    match info := _without_metadata(info):
        case types.UnionType():
            return {"anyOf": [*map(_msgspec_key_schema, info.types)]}
        case types.EnumType():
            return {"enum": [each.value for each in info.cls]}
        case types.LiteralType():
            return {"enum": [*info.values]}
        case types.IntType() | types.FloatType():
            bounds = {word: getattr(info, name) for name, word in _BOUNDS.items()}
            kind = "integer" if isinstance(info, types.IntType) else "number"
            return {"type": kind} | {k: each for k, each in bounds.items() if each is not None}
        case types.StrType():
            rules = {"minLength": info.min_length, "maxLength": info.max_length}
            return {"pattern": info.pattern} if info.pattern else rules
        case types.DateTimeType():
            return {"format": "date-time" if info.tz else "partial-date-time"}
        case types.TimeType():
            return {"format": "time" if info.tz else "partial-time"}
        case types.AnyType() | types.CustomType():
            return {}
        case types.NoneType():
            return {"type": "null"}
    formats = {
        types.UUIDType: "uuid",
        types.DateType: "date",
        types.TimeDeltaType: "duration",
        types.DecimalType: "decimal",
        types.BytesType: "base64",
    }
    if type(info) not in formats:
        raise TypeError(f"a dict's key cannot be a {type(info).__name__.removesuffix('Type')}")
    return {"format": formats[type(info)]}


def _set_property_names(schema: Schema, key: Schema) -> None:
    schema.pop("propertyNames", None)
    if names := _allowed_keys(key):
        schema["propertyNames"] = {"enum": names}
    elif pattern := _pattern(key):
        schema["propertyNames"] = {"pattern": pattern}


def _allowed_keys(key: Schema) -> list[str]:
    """Every key that is allowed, if the type lists them."""
    values = [True, False] if key.get("type") == "boolean" else key.get("enum", [])
    values = [key["const"]] if "const" in key else values
    return [
        each if isinstance(each, str) else msgspec.json.encode(each).decode()
        for each in values
        if each is not None
    ]


def _pattern(key: Schema) -> str | None:
    """Return a regular expression for the allowed keys, or None if any key is allowed."""
    kind = key.get("type")
    if "anyOf" in key:
        options = [_pattern(each) for each in key["anyOf"] if each.get("type") != "null"]
        return None if None in options else "|".join(f"({each})" for each in options)
    if kind in ("array", "object"):
        raise TypeError(f"a dict's key cannot be an {kind}")
    if names := _allowed_keys(key):
        return f"^({'|'.join(map(re.escape, names))})$"
    if kind == "integer":
        return f"^({_integer_pattern(key)})$"
    if kind == "number":
        is_signed = max(key.get("minimum", -1), key.get("exclusiveMinimum", -1)) < 0
        return f"^{'-?' if is_signed else ''}{_NUMBER}$"
    if key.get("format") in _FORMATS:
        return f"^{_FORMATS[key['format']]}$"
    if "pattern" not in key and (key.get("minLength") or key.get("maxLength")):
        return f"^.{{{key.get('minLength') or 0},{key.get('maxLength') or ''}}}$"
    return key.get("pattern")


def _integer_pattern(key: Schema) -> str:
    low = max(key.get("minimum", -_MAX_INTEGER), key.get("exclusiveMinimum", -_MAX_INTEGER - 1) + 1)
    high = min(key.get("maximum", _MAX_INTEGER), key.get("exclusiveMaximum", _MAX_INTEGER + 1) - 1)
    low, high = math.ceil(low), math.floor(high)
    negatives = [f"-{each}" for each in _range_patterns(max(-high, 1), -low)]
    zero = ["0"] if low <= 0 <= high else []
    return "|".join([*negatives, *zero, *_range_patterns(max(low, 1), high)])


def _range_patterns(low: int, high: int) -> Iterator[str]:
    """Patterns that together match the positive integers from `low` to `high`."""
    if (low, high) == (1, _MAX_INTEGER):
        yield "[1-9][0-9]{0,17}"
        return
    while low <= high:
        free_digits = 0  # The number of trailing digits that can take any value.
        while low % 10 ** (free_digits + 1) == 0 and low + 10 ** (free_digits + 1) - 1 <= high:
            free_digits += 1
        step = 10**free_digits
        prefix, first = divmod(low // step, 10)
        count = min(10 - first, (high - low + 1) // step)
        yield f"{prefix or ''}[{first}-{first + count - 1}]" + (
            f"[0-9]{{{free_digits}}}" if free_digits else ""
        )
        low += count * step
