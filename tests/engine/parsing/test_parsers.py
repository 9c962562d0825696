import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker_engine.parsing.derivation import KEY, NAME, VALUE
from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.scanner import ParsedDelta
from stoker_engine.parsing.syntax import REASONING_SYNTAXES, THINK
from stoker_engine.parsing.tool_parser import ToolSet
from tests.engine.output.test_detokenizer import split_at
from tests.model_families import CALLS, SCHEMAS, capabilities_of, template

FAMILIES = {family: capabilities_of(template(family)).calls for family in CALLS}
HARMONY = REASONING_SYNTAXES[0]


def parser_for(family, reasoning=THINK, state=ParserState.OPENING):
    return OutputParser(
        state, reasoning, ToolSet(FAMILIES[family], SCHEMAS, parallel=True), skip_whitespace=True
    )


def parse_all(parser, pieces):
    parser = copy.copy(parser)
    outputs = [*map(parser.feed, pieces), ParsedDelta()]
    parser.finish(outputs[-1], natural_end=True)
    calls = []
    for name, arguments in (call for each in outputs for call in each.calls):
        calls += [[name, b""]] if name else []
        calls[-1][1] += arguments
    reasoning, content = (
        b"".join(getattr(each, part) for each in outputs) for part in ("reasoning", "content")
    )
    return reasoning, content, calls


@st.composite
def answers(draw):
    """Mix markers, calls and fragments of them, which random bytes would never produce."""
    family = draw(st.sampled_from([*FAMILIES]))
    reasoning = draw(st.sampled_from([THINK, HARMONY]))
    call = FAMILIES[family].example
    for sentinel, value in {NAME: "weather", KEY: "note", VALUE: '}\\"é'}.items():
        call = call.replace(sentinel, value)
    whole = st.sampled_from([call, call, *reasoning.markers, "\n", " ", "null", "é"])
    fragments = st.builds(
        lambda text, a, b: text[a:b], whole, st.integers(0, 9), st.integers(0, 60)
    )
    text = "".join(draw(st.lists(whole | fragments, max_size=8)))
    state = draw(st.sampled_from([ParserState.OPENING, ParserState.REASONING]))
    return parser_for(family, reasoning, state), text.encode()


@given(answers(), st.lists(st.integers(0)))
def test_the_result_does_not_depend_on_token_boundaries(answer, points):
    parser, data = answer
    whole = parse_all(parser, [data])
    assert parse_all(parser, split_at(data, points)) == whole
    assert parse_all(parser, split_at(data, range(len(data)))) == whole


@given(st.text().filter(lambda text: "</parameter>" not in text), st.sampled_from(["city", "note"]))
def test_an_unquoted_string_argument_is_parsed_unchanged(text, key):
    parameter = f"<parameter={key}>\n{text}\n</parameter>"
    call = f"<tool_call>\n<function=weather>\n{parameter}\n</function>\n</tool_call>"
    *_, [[_, arguments]] = parse_all(parser_for("Qwen XML"), [call.encode()])
    assert json.loads(arguments) == {key: None if (key, text) == ("note", "null") else text}


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Hermes", "Write <tool_call> and then JSON."),
        ("Hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("Hermes", '<tool_call>{"name": "weather", "argum'),
        ("Llama 3", '{"name": "weather", "age": 3}'),
        ("Llama 3", 'It is {"name": "now", "parameters": {}}'),
        ("Mistral", "[TOOL_CALLS]weather is a marker \n\n"),
        ("Hermes", "I <think> so </think>"),
    ],
)
def test_text_that_only_resembles_a_call_or_reasoning_is_content(family, text):
    assert parse_all(parser_for(family), [text.encode()]) == (b"", text.encode(), [])


def test_a_call_in_the_reasoning_counts_only_if_it_is_last_or_the_syntax_allows_it():
    hermes = b'<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    assert parse_all(parser_for("Hermes"), [b"<think>a" + hermes]) == (b"a", b"", [["now", b"{}"]])
    for thought in (hermes + b" no", hermes[:-1], hermes + b"\n<tool_call>"):
        assert parse_all(parser_for("Hermes"), [b"<think>" + thought]) == (thought, b"", [])
    kimi = b"<|tool_calls_section_begin|><|tool_call_begin|>functions.now:0"
    kimi += b"<|tool_call_argument_begin|>{}"
    assert parse_all(parser_for("Kimi K2"), [b"<think>a" + kimi]) == (b"a", b"", [["now", b"{}"]])


@pytest.mark.parametrize(
    ("rest", "content", "calls"),
    [
        ("<|channel|>final<|message|>Yes", b"Yes", []),
        ("<|channel|>analysis to=functions.now code<|message|>{}", b"", [["now", b"{}"]]),
        (
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            b"Wait",
            [["now", b"{}"]],
        ),
    ],
)
def test_gpt_oss_channels_become_reasoning_content_and_calls(rest, content, calls):
    text = f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{rest}"
    assert parse_all(parser_for("gpt-oss", HARMONY), [text.encode()]) == (b"Hm", content, calls)
