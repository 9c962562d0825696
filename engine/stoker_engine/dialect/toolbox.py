"""The functions that one request may call, in its model's syntax."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stoker_engine.dialect.families import CallSyntax
from stoker_engine.dialect.notation import any_of, literal, pattern
from stoker_engine.dialect.scanner import compile_cues
from stoker_protocol.formats import Schema
from stoker_protocol.messages import Count

# Keywords that constrain nothing.
NOTES = frozenset(
    {"$comment", "$id", "$schema", "default", "deprecated", "description", "examples", "title"}
)
_NULL = {"type": "null"}


@dataclass(frozen=True)
class BareString:
    """A string that stands between tags with no quotes."""

    choices: list[str] | None = None
    min_length: int = 0
    max_length: int | None = None
    nullable: bool = False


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


class _StringRules(Struct, rename="camel", forbid_unknown_fields=True):
    type: Literal["string"] | list[Literal["string", "null"]] | None = None
    min_length: Count = 0
    max_length: Count | None = None
    enum: list[str] | None = None
    const: str | None = None


def _as_bare_string(schema: Any, root: Schema) -> BareString | None:
    """A string with any other constraint is written as JSON, where all of them are enforced."""
    rules = _rules_of(schema, root)
    options = rules["anyOf"] if rules.keys() == {"anyOf"} else None
    if nullable := isinstance(options, list) and len(options) == 2 and _NULL in options:
        rules = _rules_of(rules["anyOf"][rules["anyOf"][0] == _NULL], root)
    try:
        given = msgspec.convert(rules, _StringRules)
    except msgspec.ValidationError:
        return None
    if rules.keys() - {"type"} in ({"enum"}, {"const"}) and given.type in (None, "string"):
        choices = given.enum if given.const is None else [given.const]
        return BareString(choices, nullable=nullable) if choices else None
    types = [given.type] if isinstance(given.type, str) else given.type or []
    if "string" in types and not rules.keys() & {"enum", "const"}:
        return BareString(None, given.min_length, given.max_length, nullable or "null" in types)
    return None


def _rules_of(schema: Any, root: Schema) -> Schema:
    rules = {k: v for k, v in schema.items() if k not in NOTES} if isinstance(schema, dict) else {}
    # Pydantic and msgspec write an enum as a reference.
    if rules.keys() == {"$ref"} and isinstance(named := root.get("$defs"), dict):
        return _rules_of(named.get(str(rules["$ref"]).removeprefix("#/$defs/")), {})
    return rules
