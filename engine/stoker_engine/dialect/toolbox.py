"""The functions that one request may call, in its model's syntax."""

import re
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any

import msgspec
from msgspec import Struct

from stoker_engine.dialect.families import CallSyntax
from stoker_engine.dialect.notation import any_of, literal, pattern
from stoker_engine.dialect.scanner import compile_cues
from stoker_engine.grammar.schemas import resolved
from stoker_protocol.formats import Schema
from stoker_protocol.messages import Count

# Any other keyword is a note.
_CONSTRAINING = re.compile(
    r"\$(dynamic)?[rR]ef|type|enum|const|format|pattern|required|items|not|if|contains|multipleOf"
    r"|(all|any|one)Of|uniqueItems|prefixItems|propertyNames|dependen\w+|unevaluated\w+"
    r"|(min|max|exclusiveM)\w+|(additional|pattern)?[pP]roperties"
)
_TYPES = frozenset({"array", "boolean", "integer", "null", "number", "object", "string"})
_TYPE_NAMES = {
    list: {"array"},
    bool: {"boolean"},
    int: {"integer", "number"},
    NoneType: {"null"},
    float: {"number"},
    dict: {"object"},
}


@dataclass(frozen=True)
class BareString:
    """A string that stands between tags with no quotes."""

    choices: list[str] | None = None
    min_length: int = 0
    max_length: int | None = None
    others: frozenset[str] = frozenset()
    """Other types that the value may have. Text that is JSON of one of them is taken as that."""

    def as_json(self, text: bytes) -> bytes:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            if _TYPE_NAMES.get(type(msgspec.json.decode(text)), set()) & self.others:
                return text
        return msgspec.json.encode(text.decode(errors="replace"))


class Toolbox:
    def __init__(self, syntax: CallSyntax, schemas: dict[str, Schema], *, several: bool) -> None:
        self.syntax, self.schemas = syntax, schemas
        self.several = several and syntax.between is not None
        self.head, self.tail = syntax.call.split("$arguments")
        # A call has begun at the first byte of its arguments. Until then it could be any text.
        head = pattern(self.head, name=f"(?P<name>{any_of(list(schemas))})")
        head += pattern(" ") + "(?P<again><)" if syntax.tags else r"(?P<again>\{)"
        self.first_call = pattern(f" {syntax.opening} " if syntax.opening else " ") + head
        self.next_call = compile_cues(call=head)
        self.bare: dict[tuple[str, str], BareString] = {}
        if tags := syntax.tags:
            key = pattern(tags.key, key='(?P<name>[^<>"\\n]+)')
            self.next_key = compile_cues(key=key, tail=pattern(self.tail.strip()))
            self.value_end = compile_cues(end=f"(?:{literal(tags.pad)})?{literal(tags.end)}")
            for name, schema in schemas.items():
                for key, each in schema.get("properties", {}).items():
                    if bare := _as_bare_string(each, schema):
                        self.bare[name, key] = bare


def constraints(schema: Any) -> Schema:
    given = schema if isinstance(schema, dict) else {}
    return {key: value for key, value in given.items() if _CONSTRAINING.fullmatch(key)}


class _StringRules(Struct, rename="camel", forbid_unknown_fields=True):
    min_length: Count = 0
    max_length: Count | None = None
    enum: list[str] | None = None
    const: str | None = None


def _as_bare_string(schema: Any, root: Schema) -> BareString | None:
    """Unless each other type that it may have is unconstrained, it is all written as JSON."""
    rules = constraints(
        resolved(schema, root) if constraints(schema).keys() == {"$ref"} else schema
    )
    options = rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]
    if not isinstance(options, list):
        return None
    others, strings = set(), []
    for option in (constraints(resolved(each, root)) for each in options):
        kind = option.pop("type", "string" if option else [*_TYPES])
        kinds = set(map(str, kind if isinstance(kind, list) else [kind]))
        listing = option.keys() & {"enum", "const"}
        if not kinds <= _TYPES or (
            option and ("string" not in kinds or (listing and len(option) > 1))
        ):
            return None
        others |= set() if listing else kinds - {"string"}
        strings += [option] if "string" in kinds else []
    try:
        [given] = msgspec.convert(strings, tuple[_StringRules])
    except msgspec.ValidationError:
        return None
    choices = given.enum if given.const is None else [given.const]
    if choices == [] or (strings[0] and others - {"null"}):
        return None
    return BareString(choices, given.min_length, given.max_length, frozenset(others))
