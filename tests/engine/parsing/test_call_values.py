"""The grammar allows, and the parser reads back, each value as a real template writes it."""

import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from stoker_engine.grammar.tool_calls import arguments_schema, calls_source
from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.scanner import ParsedDelta
from stoker_engine.parsing.syntax import HERMES, THINK
from stoker_engine.parsing.tool_parser import ToolSet
from stoker_protocol.formats import Function
from tests.engine.parsing.test_parsers import FAMILIES, parse_all
from tests.engine.parsing.test_tools import tagged, tool
from tests.engine.prompt.test_real_templates import render

STRING, INTEGER, BOOLEAN = ({"type": each} for each in ("string", "integer", "boolean"))
NULL = {"type": "null"}
PLACE = {
    "type": "object",
    "properties": {"street": STRING, "open": BOOLEAN, "next": {"$ref": "#/definitions/Place"}},
    "required": ["street"],
}
DEFINED = {"definitions": {"Place": PLACE, "Unit": {"type": "string", "enum": ["c", "f"]}}}
VALUES = [
    (BOOLEAN, [True, False]),
    ({"type": ["integer", "null"]}, [None, -3]),
    ({"anyOf": [STRING, NULL]}, [None, "False", "7", ""]),
    ({"anyOf": [STRING, BOOLEAN]}, [False, "no"]),
    ({}, [True, None, 1.5, "a b", [False, "x"], {"a": None}]),
    ({"type": "number"}, [1e-07, 2, 2.5]),
    (STRING, ["True", 'é "x"\\\n', "\x1b[0m", " 7"]),
    (STRING | {"pattern": r"^[A-Z]{2}/\d$"}, ["AB/1"]),
    (STRING | {"pattern": "^a|b"}, ["ax", "xbx"]),
    (STRING | {"format": "date"}, ["2024-02-29"]),
    (STRING | {"format": "date-time"}, ["2024-01-31T10:00:00Z"]),
    (STRING | {"format": "uri"}, ["https://example.com/a?b=c#d"]),
    (STRING | {"format": "email"}, ["a.b@example.com"]),
    (STRING | {"format": "ipv6"}, ["2001:db8::1"]),
    ({"enum": ["auto", 1, False, None]}, ["auto", 1, False, None]),
    ({"oneOf": [{"const": "a"}, {"const": "b"}, INTEGER]}, ["b", 12]),
    ({"anyOf": [STRING, INTEGER | {"minimum": 1}]}, ["0", 1]),
    ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["a", ["a", "b"]]),
    ({"allOf": [{"$ref": "#/definitions/Unit"}], "description": "A unit"}, ["c"]),
    ({"type": "array", "items": STRING, "maxItems": 3}, [[], ["é\n", "it's", "</parameter>'\""]]),
    ({"type": "array", "items": {"type": ["boolean", "null"]}}, [[True, None]]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1, "b": 2}]),
    ({"$ref": "#/definitions/Place"}, [{"street": "a", "open": False, "next": {"street": "b"}}]),
]


def canonical(value):
    """Return a text in which key order does not count, and 1, 1.0 and True differ."""
    return json.dumps(value, sort_keys=True)


def grammar_of(syntax, schema, python_types=frozenset(), escapes_unicode=False, parallel=False):
    """Return the ToolSet of one function `f`, and a function that applies its grammar."""
    schemas = {"f": arguments_schema(Function("f", parameters=schema), "f")}
    tool_set = ToolSet(syntax, schemas, parallel=parallel, python_types=python_types)
    source = calls_source(tool_set, {"f": "f"}, escapes_unicode=escapes_unicode)
    start = LLMatcher(LLTokenizer("byte"), source.text.decode(), log_level=0)
    assert not start.get_error()

    def allowed_start(text):
        """Return the start of the text that the grammar accepts, which is empty if none is."""
        matcher = start.deep_copy()
        length = matcher.try_consume_tokens(list(text))
        while length and not matcher.is_accepting():
            matcher.rollback(1)
            length -= 1
        return text[:length]

    return tool_set, allowed_start


def written_by(capabilities, *arguments):
    """Return the prompt from the question to the first result of one call to `f` for each dict."""
    calls = [
        {"id": f"call_{at}", "function": {"name": "f", "arguments": json.dumps(each)}}
        for at, each in enumerate(arguments)
    ]
    results = [("tool", "RESULT.", {"tool_call_id": each["id"]}) for each in calls]
    turns = [("user", "QUESTION"), ("assistant", None, {"tool_calls": calls}), *results]
    rendered = render(capabilities, *turns, **tool({}))
    answer = rendered.rpartition("QUESTION")[2].partition("RESULT.")[0]
    # The template of DeepSeek R1's Llama distillation does not close a list of only one call.
    answer = answer.replace("call▁end｜><｜tool▁outputs", "call▁end｜><｜tool▁calls▁end｜>")  # noqa: RUF001
    if capabilities.calls and capabilities.calls.only_at_start:
        return answer[re.search(r"\[?\{|\[?\bf\b", answer).start() :]
    return answer


def is_omitted(syntax, schema, value):
    """Whether the value has a null, which the template with nested tags leaves out."""
    return bool(syntax.tags and syntax.tags.item_key) and (
        value is None or (schema == {} and "None" in repr(value))
    )


def test_a_value_as_the_template_writes_it_is_allowed_and_parsed(capabilities):
    syntax = capabilities.calls or HERMES
    schema = {"properties": {f"k{at}": each for at, (each, _) in enumerate(VALUES)}} | DEFINED
    style = (capabilities.python_types, capabilities.escapes_unicode)
    tool_set, allows = grammar_of(syntax, schema, *style)
    for arguments in (
        {f"k{at}": value}
        for at, (each, values) in enumerate(VALUES)
        for value in values
        if not is_omitted(syntax, each, value)
    ):
        text = written_by(capabilities, arguments).encode()
        parser = OutputParser(ParserState.ANSWERING, None, tool_set)
        [[_, found]] = parse_all(parser, [text])[2]
        assert canonical(json.loads(found)) == canonical(arguments), text
        assert allows(parser.feed(text).source), text


def test_a_final_call_in_unclosed_reasoning_is_parsed_in_every_family(capabilities):
    syntax = capabilities.calls or HERMES
    tool_set, allows = grammar_of(
        syntax, {"properties": {"on": BOOLEAN}}, capabilities.python_types
    )
    source = OutputParser(ParserState.ANSWERING, None, tool_set).feed(
        written_by(capabilities, {"on": False}).encode()
    )
    call, reasoning = allows(source.source), capabilities.reasoning or THINK
    if reasoning.close.encode() in call:  # Inkling ends calls and reasoning with the same marker.
        reasoning = THINK
    parser, end = (
        OutputParser(ParserState.REASONING, reasoning, tool_set),
        ParsedDelta(),
    )
    out = parser.feed(b"Dark.\n\n" + call.lstrip())
    parser.finish(end, natural_end=True)
    [(name, arguments)] = out.calls + end.calls
    assert (out.reasoning, name, json.loads(arguments)) == (b"Dark.", "f", {"on": False})


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (BOOLEAN, "None"),
        ({"const": True}, "False"),
        (STRING | {"pattern": "^a$"}, "ab"),
        (STRING | {"format": "date"}, "2023-02-29"),
        (STRING | {"format": "ipv4"}, "1.2.3.256"),
        ({"enum": ["a", 1]}, "2"),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, "[1]"),
        ({"type": "array", "items": STRING, "maxItems": 1}, "['a', 'b']"),
        ({"type": "array", "items": {"enum": ["a"]}}, "['b']"),
        (PLACE, "{'open': True}"),
    ],
)
def test_a_value_that_breaks_its_schema_is_not_allowed_in_any_spelling(schema, text):
    python_types = frozenset({"boolean", "null", "array", "object"})
    whole = {"properties": {"a": schema}} | DEFINED
    _, allows = grammar_of(FAMILIES["Qwen XML"], whole, python_types)
    assert allows(tagged().encode())
    assert not allows(tagged(a=text).encode())
