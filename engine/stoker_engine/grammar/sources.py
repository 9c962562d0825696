"""Writes a `response_format` as llguidance's input, and finds the place of a fault in it."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, assert_never

import msgspec

from stoker_engine.grammar.schema_rewrites import enforceable, has_long_lexeme, standing_alone
from stoker_engine.parsing.json_schema import (
    CHILDREN,
    NAMED_CHILDREN,
    check_json,
    normalised,
)
from stoker_engine.parsing.syntax import any_of
from stoker_protocol import formats
from stoker_protocol.codec import check_shape
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Schema

MAX_BYTES = 128 * 2**10
MAX_KEYS = 4000
"""The time to compile an object grows with the square of its properties."""
MAX_RULES = 500
"""The time to report a fault grows faster still with the chain of rules that leads to it."""

Complaint = Callable[[bytes], str]
"""What is wrong with a grammar, or nothing."""

_KEY_END = re.compile(rb'"(?:\s|\\[nrt])*:')  # Also in a schema that a Lark grammar holds.
_RULE = re.compile(r"(?m)^[ \t]*[?!]?[\w.-]+[ \t]*[:\[]")
_SECONDS_TO_LOCATE = 0.5
# With `\u`, a listed key could be spelt another way, and pass for one that is not listed.
_NO_UNICODE_ESCAPES: Schema = {"json_allowed_escapes": 'nrbtf\\"'}
# llguidance finds a forced run in one call that holds the GIL, and limits only the number of its
# lexemes. A grammar that repeats a long lexeme could stop the worker for minutes. This option is
# global, so it works from a grammar that nothing refers to.
_NO_FORCING: Schema = {
    "name": "options",
    "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""',
}


@dataclass(frozen=True)
class GrammarSource:
    text: bytes
    place: str
    schemas: dict[str, Schema] = field(default_factory=dict)
    """Those that it was made from, by their places in the request."""
    forces: bool = True
    """Whether it is safe to look for forced text. If not, each token is sampled under a mask."""

    @classmethod
    def of(
        cls, grammars: list[Schema], place: str, schemas: dict[str, Schema], *, forces: bool = True
    ) -> "GrammarSource":
        text = msgspec.json.encode({"grammars": grammars})
        check_size(len(text), place, MAX_BYTES * (1 + (len(grammars) > 1)))
        if any(len(_KEY_END.findall(msgspec.json.encode(each))) > MAX_KEYS for each in grammars):
            message = f"`{place}` has a schema with more than the limit of {MAX_KEYS} keys"
            raise InvalidRequestError(message, param=place, limit=MAX_KEYS)
        if forces and not has_long_lexeme([*schemas.values()]):
            return cls(text, place, schemas)
        text = msgspec.json.encode({"grammars": [*grammars, _NO_FORCING]})
        return cls(text, place, schemas, forces=False)

    def locate(self, reason: str, complaint: Complaint) -> tuple[str, str]:
        """llguidance names no place, so look for the deepest schema that fails by itself."""
        deadline = time.monotonic() + _SECONDS_TO_LOCATE
        fault = (self.place, reason)
        for place, root in self.schemas.items():
            suspects = [(place, root)]
            while suspects and (time.monotonic() < deadline or fault[0] == self.place):
                at, schema = suspects.pop(0)
                grammars = [json_grammar(standing_alone(schema, root))]
                found = complaint(msgspec.json.encode({"grammars": grammars}))
                if found and (schema is root or found == fault[1]):
                    fault, suspects = (at, found), list(_children(at, schema))
            if fault[0] != self.place:
                break
        return fault


def check_size(size: int, place: str, limit: int = MAX_BYTES) -> None:
    if size > limit:
        message = f"`{place}` makes a grammar of {size} bytes, and the limit is {limit}"
        raise InvalidRequestError(message, param=place, limit=limit)


def format_source(wanted: formats.ResponseFormat) -> GrammarSource:
    match wanted:
        case formats.JsonSchemaFormat(json_schema=named):
            return _schema_source(named.schema, "response_format.json_schema.schema")
        case formats.JsonObjectFormat(schema=schema):
            place = "response_format.schema"
            return _schema_source(_decoded(schema, place) or {"type": "object"}, place)
        case formats.RegexFormat(regex=expression):
            check_size(len(expression), "response_format.regex")
            return _lark_source(_regex_as_lark(expression), "response_format.regex")
        case formats.ChoiceFormat(choices=choices):
            check_size(len(choices) + sum(map(len, choices)), "response_format.choices")
            return _lark_source(f"start: /{any_of(choices)}/", "response_format.choices")
        case formats.GrammarFormat(grammar=text, syntax=syntax):
            place = "response_format.grammar"
            check_size(len(text), place)
            is_gbnf = syntax == "gbnf" or (
                syntax is None and re.search(r"(?m)^\s*root\s*::=", text)
            )
            lark = _gbnf_as_lark(text, place) if is_gbnf else text
            return _lark_source(lark, place, forces=False)
        case _:
            assert_never(wanted)


def json_grammar(schema: Schema, **options: object) -> Schema:
    """Fixed whitespace cannot run on, and is forced with the keys around it.

    These options replace the schema's own, which could ask for constraints to be dropped.
    """
    fixed = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    return {"json_schema": schema | {"x-guidance": fixed | _NO_UNICODE_ESCAPES | options}}


def arguments_grammar(schema: Schema, *, escapes_unicode: bool) -> Schema:
    """JSON as templates write it in a call, where a control character is a `\\u` escape."""
    options: Schema = {"item_separator": ", ?", "key_separator": ": ?"}
    if not _has_listed_and_free_keys(schema):
        options["json_allowed_escapes"] = 'nrbtfu\\"'
        options |= {"json_allow_general_unicode_escapes": True} if escapes_unicode else {}
    return json_grammar(schema, **options)


def _has_listed_and_free_keys(value: object) -> bool:
    if isinstance(value, dict):
        if value.get("properties") and value.get("additionalProperties") is not False:
            return True
        value = list(value.values())
    return isinstance(value, list) and any(map(_has_listed_and_free_keys, value))


def _schema_source(schema: Schema, place: str) -> GrammarSource:
    check_json({place: schema}, place)
    schema = enforceable(normalised(schema))
    return GrammarSource.of([json_grammar(schema)], place, {place: schema})


def _lark_source(text: str, place: str, *, forces: bool = True) -> GrammarSource:
    check_size(len(text), place)
    if len(_RULE.findall(text)) > MAX_RULES:
        message = f"`{place}` has more than the limit of {MAX_RULES} rules"
        raise InvalidRequestError(message, param=place, limit=MAX_RULES)
    return GrammarSource.of([{"lark_grammar": text}], place, {}, forces=forces)


def _decoded(schema: Schema | str | None, place: str) -> Schema | None:
    if not isinstance(schema, str):
        return schema
    check_size(len(schema), place)
    try:
        decoded = msgspec.json.decode(schema, type=Schema)
    except (msgspec.DecodeError, RecursionError) as cause:
        raise InvalidRequestError(f"`{place}` is no JSON object: {cause}", param=place) from None
    check_shape(decoded, 64)
    return decoded


def _regex_as_lark(expression: str) -> str:
    from llguidance import regex_to_lark

    # It must match the whole answer, so anchors at its ends say nothing more.
    expression = re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$\Z", r"\1", expression)
    return f"start: /{regex_to_lark(expression, 'dws') or '(?:)'}/"


def _gbnf_as_lark(text: str, place: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as cause:  # It raises the bare class, and RecursionError for deep nesting.
        raise InvalidRequestError(f"`{place}` cannot be read: {cause}", param=place) from None


def _children(place: str, schema: Schema) -> Iterator[tuple[str, Schema]]:
    found: list[tuple[str, Any]] = []
    for key in (*NAMED_CHILDREN, *CHILDREN):
        value = schema.get(key)
        if isinstance(value, list):
            found += [(f"{place}.{key}[{at}]", each) for at, each in enumerate(value)]
        elif isinstance(value, dict) and key in NAMED_CHILDREN:
            found += [(f"{place}.{key}.{name}", each) for name, each in value.items()]
        else:
            found.append((f"{place}.{key}", value))
    # A reference fails when its target does, and the target is the better place to name.
    return ((at, each) for at, each in found if isinstance(each, dict) and "$ref" not in each)
