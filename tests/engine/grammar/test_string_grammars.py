"""A string argument's Lark grammar or regular expression is enforced in every call syntax."""

import json

import pytest

from stoker_engine.grammar.tool_calls import arguments_schema
from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.syntax import HERMES
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function
from tests.engine.parsing.test_call_values import grammar_of, written_by
from tests.engine.parsing.test_parsers import parse_all

# The shape of the grammar that Codex sends for its `apply_patch` tool.
PATCH_GRAMMAR = """start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " path LF added+
    | "*** Update File: " path LF (context | changed)+
path: /(.+)/
added: "+" /(.*)/ LF -> line
context: ("@@" | "@@ " /(.+)/) LF
changed: ("+" | "-" | " ") /(.*)/ LF
%import common.LF
"""
PATCH = "*** Begin Patch\n*** Add File: a.py\n+print(\"a\\n\")\n+\tb = 'c'\n*** End Patch\n"
ARITHMETIC = """?start: sum
?sum: product | sum "+" product -> add  // Left recursion.
?product: atom "*" product | atom  # Right recursion.
?atom: N | "(" sum ")"
%import common.INT -> N
%import common (WS_INLINE, LF)
%ignore WS_INLINE
%ignore LF
"""
JSON = """start: value
value: "[" [value ("," value)*] "]" | "{" [pair ("," pair)*] "}" | ESCAPED_STRING | SIGNED_NUMBER
pair: ESCAPED_STRING ":" value
%import common (ESCAPED_STRING, SIGNED_NUMBER)
"""


def schema_of(definition, syntax="lark"):
    grammar = {"syntax": syntax, "definition": definition}
    return {
        "properties": {"input": {"type": "string", "x-grammar": grammar}},
        "required": ["input"],
    }


@pytest.mark.parametrize(
    ("syntax", "definition", "valid", "invalid"),
    [
        ("lark", PATCH_GRAMMAR, [PATCH], [PATCH[1:], PATCH.replace("+p", "p"), PATCH + "x"]),
        ("lark", "\ufeff" + PATCH_GRAMMAR.replace("\n", "\r\n"), [PATCH], [""]),
        ("lark", ARITHMETIC, ["1" + " +\n2*3" * 50, "((1+2)*3)"], ["1+", "(1", "1 2", "()"]),
        ("lark", JSON, ['{"é":[[-1.5e3],{},"\\""]}'], ["[1,]", "{1:2}", "[[]"]),
        ("lark", 'start: "a".."c"~2..3 "x"i~2 "."{,1}', ["abXx", "cccxx."], ["axx", "adxx"]),
        ("lark", 'start: A\nA.2: /a.\\//s "\\x00\\"#"', ['a\n/\0"#'], ["a\n/"]),
        ("lark", 'start: "<" start* ">"', ["<<><<>>>"], ["<<>"]),
        ("lark", 'start: start? "a" |', ["", "aaa"], ["b"]),
        ("regex", r'^\d{2}|"[a-z]+"\n$', ["12", '"ab"\n'], ["123", 'x"ab"\n']),
    ],
    ids=lambda each: "",
)
def test_a_grammar_allows_exactly_its_own_texts(syntax, definition, valid, invalid):
    _, allowed_start = grammar_of(HERMES, schema_of(definition, syntax))
    for text in valid + invalid:
        call = json.dumps({"name": "f", "arguments": {"input": text}}, ensure_ascii=False)
        written = f"<tool_call>{call}</tool_call>".encode()
        assert (allowed_start(written) == written) == (text in valid), text


def test_a_patch_is_enforced_as_each_real_template_writes_it(capabilities):
    style = (capabilities.python_types, capabilities.escapes_unicode)
    tool_set, allows = grammar_of(capabilities.calls or HERMES, schema_of(PATCH_GRAMMAR), *style)
    for patch, is_valid in ((PATCH, True), (PATCH.replace("Add", "Put"), False)):
        # Among Python literals, a string that has both a pattern and escapes takes double quotes.
        text = written_by(capabilities, {"input": patch}).replace(repr(patch), json.dumps(patch))
        accepted = allows(
            OutputParser(ParserState.ANSWERING, None, tool_set).feed(text.encode()).source
        )
        calls = parse_all(OutputParser(ParserState.ANSWERING, None, tool_set), [accepted])[2]
        assert [json.loads(each) for _, each in calls] == [{"input": patch}] * is_valid


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'a: "a"', "`start` is not defined"),
        ("lark", "start: b", "`b` is not defined"),
        ("lark", 'start: "a"\nstart: "b"', "defined twice"),
        ("lark", 'start: ("a"', "brackets of `start`"),
        ("lark", 'start: "a"\n\n%declare A', "line 3"),
        ("lark", "start: A\n%import common.A", "common.A"),
        ("lark", r'start: "\ud83d"', "invalid escape"),
        ("lark", 'start: "ab".."c"', "one character"),
        ("lark", 'start: "a" start', "allows no text"),
        ("lark", "".join(f"r{i}: r{i + 1}\n" for i in range(501)), "limit of 500 rules"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", "a" * 200_000, "limit of 131072"),
        ("ebnf", "a", "Invalid enum value 'ebnf'"),
    ],
    ids=lambda each: each[:12],
)
def test_a_bad_grammar_is_refused_with_its_cause(syntax, definition, cause):
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        grammar_of(HERMES, schema_of(definition, syntax))
    assert raised.value.details["param"] == "f.properties.input"


@pytest.mark.parametrize(("doublings", "last"), [(400, '"a"'), (8, '"a" | "(" r0 ")"')])
def test_a_grammar_that_expands_too_far_allows_any_text_or_is_refused_if_strict(doublings, last):
    rules = "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(doublings))
    schema = schema_of(f"start: r0\n{rules}r{doublings}: {last}")
    _, allowed_start = grammar_of(HERMES, schema)
    assert allowed_start(b'<tool_call>{"name": "f", "arguments": {"input": "b"}}</tool_call>')
    with pytest.raises(InvalidRequestError, match="expand to over"):
        arguments_schema(Function("f", parameters=schema, strict=True), "f")
