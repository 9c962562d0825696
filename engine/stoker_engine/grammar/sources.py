"""Translates a `response_format` to llguidance's input, and locates errors in it."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, assert_never

import msgspec

from stoker_engine.grammar.schema_rewrites import (
    has_long_lexeme,
    rewrite_for_llguidance,
    standalone_schema,
)
from stoker_engine.parsing.json_schema import (
    CHILDREN,
    NAMED_CHILDREN,
    check_json,
    normalise_schema,
)
from stoker_engine.parsing.syntax import any_of
from stoker_protocol import formats
from stoker_protocol.codec import check_shape
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Schema

MAX_BYTES = 128 * 2**10
MAX_KEYS = 4000
"""Compile time grows with the square of the number of an object's properties."""
MAX_RULES = 500
"""The time to report an error grows even faster with the chain of rules that leads to it."""

INDENT = r"[ \n]{1,64}"
"""The whitespace between the parts of indented JSON."""
_JSON_STRING_OR_SPACING = re.compile(
    r'(?P<string>"(?:[^"\\]|\\.)*+"?)|(?P<separator>[,:])[ \t\r\n]*|[ \t\r\n]+'
)

ErrorCheck = Callable[[bytes], str]
"""Returns a grammar's compile error, or an empty string."""

# This also matches in a schema that is embedded in a Lark grammar.
_KEY_END = re.compile(rb'"(?:\s|\\[nrt])*:')
_RULE = re.compile(r"(?m)^[ \t]*[?!]?[\w.-]+[ \t]*[:\[]")
_SECONDS_TO_LOCATE = 0.5
# With `\u` escapes, a listed key could be spelt differently and be accepted as an unlisted key.
_NO_UNICODE_ESCAPES: Schema = {"json_allowed_escapes": 'nrbtf\\"'}
# llguidance computes a forced run in one call that holds the GIL, and limits only the number of
# lexemes in it. A grammar that repeats a long lexeme could block the worker for minutes. This
# option turns forcing off. It is global, so it works from a grammar that nothing refers to.
_NO_FORCING: Schema = {
    "name": "options",
    "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""',
}


@dataclass(frozen=True)
class GrammarSource:
    """A grammar in llguidance's JSON format, with the request parameter that it came from."""

    text: bytes
    param: str
    schemas: dict[str, Schema] = field(default_factory=dict)
    """The JSON schemas that the grammar was made from, by their paths in the request."""
    fast_forward: bool = True
    """Whether it is safe to compute forced text. If not, each token is sampled under a mask."""

    @classmethod
    def of(
        cls,
        grammars: list[Schema],
        param: str,
        schemas: dict[str, Schema],
        *,
        fast_forward: bool = True,
    ) -> "GrammarSource":
        text = msgspec.json.encode({"grammars": grammars})
        check_size(len(text), param, MAX_BYTES * (1 + (len(grammars) > 1)))
        if any(len(_KEY_END.findall(msgspec.json.encode(each))) > MAX_KEYS for each in grammars):
            message = f"`{param}` has a schema with more than the limit of {MAX_KEYS} keys"
            raise InvalidRequestError(message, param=param, limit=MAX_KEYS)
        if fast_forward and not has_long_lexeme([*schemas.values()]):
            return cls(text, param, schemas)
        text = msgspec.json.encode({"grammars": [*grammars, _NO_FORCING]})
        return cls(text, param, schemas, fast_forward=False)

    def locate_error(self, reason: str, error_for: ErrorCheck) -> tuple[str, str]:
        """Return the path and the error of the deepest subschema that fails to compile alone.

        llguidance's errors do not say where in a schema the problem is.
        """
        deadline = time.monotonic() + _SECONDS_TO_LOCATE
        best = (self.param, reason)
        for param, root in self.schemas.items():
            candidates = [(param, root)]
            while candidates and (time.monotonic() < deadline or best[0] == self.param):
                path, schema = candidates.pop(0)
                grammars = [json_grammar(standalone_schema(schema, root))]
                error = error_for(msgspec.json.encode({"grammars": grammars}))
                if error and (schema is root or error == best[1]):
                    best, candidates = (path, error), list(_subschemas(path, schema))
            if best[0] != self.param:
                break
        return best


def check_size(size: int, param: str, limit: int = MAX_BYTES) -> None:
    if size > limit:
        message = f"`{param}` makes a grammar of {size} bytes, and the limit is {limit}"
        raise InvalidRequestError(message, param=param, limit=limit)


def format_source(response_format: formats.ResponseFormat) -> GrammarSource:
    match response_format:
        case formats.JsonSchemaFormat(json_schema=named):
            return _schema_source(named.schema, "response_format.json_schema.schema")
        case formats.JsonObjectFormat(schema=schema):
            param = "response_format.schema"
            return _schema_source(_decode_schema(schema, param) or {"type": "object"}, param)
        case formats.RegexFormat(regex=expression):
            check_size(len(expression), "response_format.regex")
            return _lark_source(_regex_as_lark(expression), "response_format.regex")
        case formats.ChoiceFormat(choices=choices):
            check_size(len(choices) + sum(map(len, choices)), "response_format.choices")
            return _lark_source(f"start: /{any_of(choices)}/", "response_format.choices")
        case formats.GrammarFormat(grammar=text, syntax=syntax):
            param = "response_format.grammar"
            check_size(len(text), param)
            is_gbnf = syntax == "gbnf" or (
                syntax is None and re.search(r"(?m)^\s*root\s*::=", text)
            )
            lark = _gbnf_as_lark(text, param) if is_gbnf else text
            return _lark_source(lark, param, fast_forward=False)
        case _:
            assert_never(response_format)


def json_grammar(schema: Schema, **options: object) -> Schema:
    """Return the grammar of a JSON schema, with fixed whitespace.

    Fixed whitespace keeps a model from writing it endlessly, and can be fast-forwarded along with
    the keys. These options replace the schema's own, which could ask for constraints to be dropped.
    """
    fixed = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    return {"json_schema": schema | {"x-guidance": fixed | _NO_UNICODE_ESCAPES | options}}


def with_fixed_whitespace(start: str) -> str:
    """Rewrite the start of a JSON text with the whitespace that `json_grammar` requires."""

    def respace(found: re.Match[str]) -> str:
        if separator := found["separator"]:
            # After a final separator, the space is the model's to write.
            return separator if found.end("separator") == len(start) else f"{separator} "
        return found["string"] or ""

    return _JSON_STRING_OR_SPACING.sub(respace, start)


def arguments_grammar(schema: Schema, *, escapes_unicode: bool, indented: bool = False) -> Schema:
    """Return the grammar of a call's JSON arguments, with the escapes that templates write."""
    options: Schema = {"item_separator": ", ?", "key_separator": ": ?"}
    if indented:
        options = {"item_separator": ",", "key_separator": ":", "whitespace_pattern": INDENT}
    if not _has_listed_and_additional_keys(schema):
        options["json_allowed_escapes"] = 'nrbtfu\\"'
        options |= {"json_allow_general_unicode_escapes": True} if escapes_unicode else {}
    return json_grammar(schema, **options)


def _has_listed_and_additional_keys(value: object) -> bool:
    if isinstance(value, dict):
        if value.get("properties") and value.get("additionalProperties") is not False:
            return True
        value = list(value.values())
    return isinstance(value, list) and any(map(_has_listed_and_additional_keys, value))


def without_anchors(expression: str) -> str:
    """Remove the anchors at the ends of an expression that must match a whole text anyway."""
    return re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$\Z", r"\1", expression)


def _schema_source(schema: Schema, param: str) -> GrammarSource:
    check_json({param: schema}, param)
    schema = rewrite_for_llguidance(normalise_schema(schema))
    return GrammarSource.of([json_grammar(schema)], param, {param: schema})


def _lark_source(text: str, param: str, *, fast_forward: bool = True) -> GrammarSource:
    check_size(len(text), param)
    if len(_RULE.findall(text)) > MAX_RULES:
        message = f"`{param}` has more than the limit of {MAX_RULES} rules"
        raise InvalidRequestError(message, param=param, limit=MAX_RULES)
    return GrammarSource.of([{"lark_grammar": text}], param, {}, fast_forward=fast_forward)


def _decode_schema(schema: Schema | str | None, param: str) -> Schema | None:
    if not isinstance(schema, str):
        return schema
    check_size(len(schema), param)
    try:
        decoded = msgspec.json.decode(schema, type=Schema)
    except (msgspec.DecodeError, RecursionError) as cause:
        raise InvalidRequestError(f"`{param}` is no JSON object: {cause}", param=param) from None
    check_shape(decoded, 64)
    return decoded


def _regex_as_lark(expression: str) -> str:
    from llguidance import regex_to_lark

    return f"start: /{regex_to_lark(without_anchors(expression), 'dws') or '(?:)'}/"


def _gbnf_as_lark(text: str, param: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as cause:  # It raises a plain Exception, or RecursionError for deep nesting.
        raise InvalidRequestError(f"`{param}` cannot be read: {cause}", param=param) from None


def _subschemas(param: str, schema: Schema) -> Iterator[tuple[str, Schema]]:
    found: list[tuple[str, Any]] = []
    for key in (*NAMED_CHILDREN, *CHILDREN):
        value = schema.get(key)
        if isinstance(value, list):
            found += [(f"{param}.{key}[{at}]", each) for at, each in enumerate(value)]
        elif isinstance(value, dict) and key in NAMED_CHILDREN:
            found += [(f"{param}.{key}.{name}", each) for name, each in value.items()]
        else:
            found.append((f"{param}.{key}", value))
    # A reference fails when its target does, and the target is the more useful path to report.
    return ((at, each) for at, each in found if isinstance(each, dict) and "$ref" not in each)
