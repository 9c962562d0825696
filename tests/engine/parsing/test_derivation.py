"""Calls survive a round trip through real and invented templates, whose syntax is derived."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.syntax import HERMES
from tests import llama_cpp_source, tiny_models
from tests.engine.output.test_detokenizer import split_at
from tests.engine.parsing.test_call_values import (
    BOOLEAN,
    INTEGER,
    NULL,
    STRING,
    canonical,
    grammar_of,
    written_by,
)
from tests.engine.parsing.test_parsers import parse_all
from tests.engine.parsing.test_tools import ask, calls_of, tool
from tests.engine.prompt.test_real_templates import render
from tests.kit import script
from tests.model_families import capabilities_of, template

STOP = {
    "type": "object",
    "properties": {"name": STRING, "open": BOOLEAN, "hours": {"type": "array", "items": INTEGER}},
    "additionalProperties": False,
}
SCHEMA = {
    "properties": {
        "text": STRING,
        "ratio": {"type": "number"},
        "count": {"anyOf": [INTEGER, NULL]},
        "first stop": STOP,
        "stops": {"type": "array", "items": STOP},
        "labels": {"type": "object", "additionalProperties": STRING},
    }
}
TEXT = 'It\'s "é", C:\\new\n\t<b x="1">a &amp; b</b> {c: [1, (2)]}'
CALLS = [
    {"text": TEXT, "ratio": -1.5e-07, "count": 3, "labels": {"a-b": "true", "c": "7"}},
    {
        "first stop": {"name": TEXT, "open": False, "hours": []},
        "stops": [{"name": "", "hours": [1, 2]}, {}, {"open": True}],
    },
]

_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH = "{% for k, v in c.function.arguments.items() %}"
_COMMA = "{{ ', ' if not loop.last }}{% endfor %}"
_BARE = "{{ v if v is string else v | tojson }}"


def _listed(opening, call, separator, closing):
    first, last = f"{{{{ {opening!r} if loop.first }}}}", f"{closing!r} if loop.last"
    return f"{first}{call}{{{{ {last} else {separator!r} }}}}"


INVENTED = {
    "other keys": _listed("<acts>[", f'{{"do":"{_NAME}","with":{_JSON}}}', ",", "]</acts>"),
    "no markers": _listed("[", f'{{"name": "{_NAME}", "args": {_JSON}}}', ", ", "]"),
    "prose": f"Action: {_NAME}\nAction Input: {_JSON}\n",
    "notation's own symbols": f"@@run($id; \\{_NAME})({_JSON});",
    "counted": f"<step n={{{{ loop.index }}}} id='{{{{ c.id }}}}'>{_NAME} {_JSON}</step>",
    "name in the end tag": f"<use><{_NAME}>{_JSON}</{_NAME}></use>",
    "printed arguments": f"<run>{_NAME}|{{{{ c.function.arguments }}}}</run>",
    "concatenated arguments": "{{ '<run>' + c.function.name + c.function.arguments + '</run>' }}",
    "indented": f"<run>{_NAME}\n{{{{ c.function.arguments | tojson(indent=2) }}}}</run>",
    "square tags": f"[CALL]{_NAME}{_EACH}[KEY]{{{{ k }}}}[IS]{_BARE}[/IS]{{% endfor %}}[/CALL]",
    "non-ASCII tags": f"⟦{_NAME}⟧{_EACH}«{{{{ k }}}}» {_BARE}¶\n{{% endfor %}}∎",
    "keys as tags": f"<use tool='{_NAME}'>\n{_EACH}  <{{{{ k }}}}>{_BARE}</{{{{ k }}}}>\n"
    "{% endfor %}</use>",
    "JSON between tags": f"<fn {_NAME}>{_EACH}<in {{{{ k }}}}>{{{{ v | tojson }}}}</in>"
    "{% endfor %}</fn>",
    "typed tags": f"<fn {_NAME}>{_EACH}<in {{{{ k }}}}"
    " as={{ 'text' if v is string else 'json' }}>"
    f"{_BARE}</in>{{% endfor %}}</fn>",
    "Python": _listed(
        "```tool_code\n",
        f"print(api.{_NAME}({_EACH}{{{{ k }}}}={{{{ v | tojson }}}}{_COMMA}))",
        "\n",
        "\n```",
    ),
    "JavaScript": f"<js>{_NAME}({{ {_EACH}{{{{ k }}}}: {{{{ v | tojson }}}}{_COMMA} }})</js>",
}
UNSUPPORTED = {
    "name last": f'<run>{{"arguments": {_JSON}, "name": "{_NAME}"}}</run>',
    "no name": f"<run>{_JSON}</run>",
    "no end tags": f"call {_NAME}\n{_EACH}{{{{ k }}}}: {{{{ v }}}}\n{{% endfor %}}",
    "entities": f"<fn {_NAME}>{_EACH}<in {{{{ k }}}}>{{{{ v | e }}}}</in>{{% endfor %}}</fn>",
    "JSON in a string": f"<run>{_NAME} {{{{ c.function.arguments | tojson | tojson }}}}</run>",
    "positional": f"<run>{_NAME}({_EACH}{{{{ v | tojson }}}}{_COMMA})</run>",
}


def check_round_trip(capabilities, points):
    syntax = capabilities.calls or HERMES
    style = (capabilities.python_types, capabilities.escapes_unicode)
    tool_set, allows = grammar_of(syntax, SCHEMA, *style, parallel=True)
    omits_null = syntax.tags and syntax.tags.item_key
    turns = [CALLS, [{}, {"count": 0 if omits_null else None}]]
    for calls in turns if tool_set.parallel else [[each] for turn in turns for each in turn]:
        text = written_by(capabilities, *calls).encode()
        parser = OutputParser(ParserState.ANSWERING, None, tool_set)
        whole = parse_all(parser, [text])
        assert [(name, canonical(json.loads(each))) for name, each in whole[2]] == [
            ("f", canonical(each)) for each in calls
        ]
        assert parse_all(parser, split_at(text, points)) == whole
        assert parse_all(parser, split_at(text, range(len(text)))) == whole
        accepted = allows(parser.feed(text).source)
        # The grammar must accept all of the calls, and not only the first.
        parser = OutputParser(ParserState.ANSWERING, None, tool_set)
        assert parse_all(parser, [accepted])[2] == whole[2], text


@settings(max_examples=3)
@given(points=st.lists(st.integers(0, 2000), min_size=5))
def test_calls_survive_a_round_trip_through_a_real_template(capabilities, points):
    check_round_trip(capabilities, points)


@pytest.mark.parametrize("name", INVENTED)
@settings(max_examples=3)
@given(points=st.lists(st.integers(0, 2000), min_size=5))
def test_calls_survive_a_round_trip_through_an_invented_template(name, points):
    capabilities = capabilities_of(template(name, calls=INVENTED))
    assert capabilities.calls
    check_round_trip(capabilities, points)


def test_only_the_templates_without_any_tool_syntax_get_the_generic_prompt():
    names = llama_cpp_source.chat_template_names()
    generic = [n for n in names if not capabilities_of(llama_cpp_source.template(n)).calls]
    assert generic == [
        "HuggingFaceTB-SmolLM3-3B",
        "google-gemma-2-2b-it",
        "llama-cpp-rwkv-world",
        "microsoft-Phi-3.5-mini-instruct",
    ]
    assert not any("tool_calls" in llama_cpp_source.template(name) for name in generic)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_syntax_that_cannot_be_parsed_gets_the_generic_prompt(name):
    capabilities = capabilities_of(template(name, calls=UNSUPPORTED))
    assert capabilities.calls is None
    check_round_trip(capabilities, [])


def test_a_template_that_omits_the_tools_is_given_them_with_a_call_in_its_own_syntax():
    capabilities = capabilities_of(llama_cpp_source.template("deepseek-ai-DeepSeek-V3.1"))
    rendered = render(capabilities, ("user", "Go"), **tool({}))
    assert "The time" in rendered
    assert capabilities.calls.opening in rendered
    assert "<tool_call>" not in rendered


@pytest.mark.parametrize(
    "name",
    ["google-gemma-4-31B-it", "LFM2.5-8B-A1B", "MiniMax-M3", "Kimi-K3", "openbmb-MiniCPM5-1B"],
)
@pytest.mark.parametrize(
    "arguments",
    [
        {"ratio": "high"},
        {"other": 1},
        {"first stop": {"open": 3}},
        {"stops": [{"hours": [1.5]}]},
        {"stops": {"name": "a"}},
    ],
    ids=str,
)
def test_a_call_that_breaks_its_schema_is_not_allowed(name, arguments):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(arguments, SCHEMA | {"additionalProperties": False})
    capabilities = capabilities_of(llama_cpp_source.template(name))
    tool_set, allows = grammar_of(capabilities.calls, SCHEMA, capabilities.python_types)
    parser = OutputParser(ParserState.ANSWERING, None, tool_set)
    source = parser.feed(written_by(capabilities, arguments).encode()).source
    assert source
    assert not allows(source)


def test_the_escapes_that_a_model_writes_in_a_python_string_become_json():
    syntax = capabilities_of(llama_cpp_source.template("LFM2.5-8B-A1B")).calls
    tool_set, allows = grammar_of(syntax, SCHEMA)
    text = rb"""<|tool_call_start|>[f(text='\'\"\x1b\u00e9\\n\n')]<|tool_call_end|>"""
    [[_, found]] = parse_all(OutputParser(ParserState.ANSWERING, None, tool_set), [text])[2]
    assert json.loads(found) == {"text": "'\"\x1bé\\n\n"}
    assert allows(text)


@pytest.mark.parametrize(
    ("name", "markers", "parts"),
    [
        (
            "google-gemma-4-31B-it",
            [
                "<|channel>",
                "<channel|>",
                "<|tool_call>",
                "<tool_call|>",
                '<|"|>',
                "<|tool_response>",
            ],
            '<|channel>thought\nHm<channel|>Wait<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}'
            "<tool_call|>",
        ),
        (
            "Kimi-K3",
            ["<|open|>", "<|close|>", "<|sep|>"],
            "Hm<|close|>think<|sep|><|open|>response<|sep|>Wait<|close|>response<|sep|>"
            '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
            '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>'
            '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
            "<|close|>call<|sep|><|close|>tools",
        ),
        (
            "thinkingmachines-Inkling-2-Small",
            ["<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"],
            "<|message_model|><|content_thinking|>Hm<|end_message|><|message_model|>"
            "<|content_text|>Wait<|end_message|><|message_model|>weather"
            '<|content_invoke_tool_json|>{"name":"weather","args":{"city":"Oslo","days":2}}'
            "<|end_message|>",
        ),
        (
            "muse-spark",
            ["<|message|>", "<|eom|>", "<|start|>"],
            " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>Wait<|eom|>"
            "<|start|>assistant to=weather<|message|><atem:function_calls>\n"
            '<atem:invoke name="weather">\n<atem:parameter name="city">Oslo</atem:parameter>\n'
            '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n'
            "</atem:function_calls>",
        ),
        (
            "upstage-Solar-Open-100B",
            ["<|think|>", "<|content|>", "<|begin|>", "<|tool_calls|>", "<|calls|>"],
            "<|think|>Hm<|end|><|begin|>assistant<|content|>Wait<|tool_calls|><|tool_call:begin|>a1"
            '<|tool_call:name|>weather<|tool_call:args|>{"city": "Oslo", "days": 2}'
            "<|tool_call:end|>",
        ),
    ],
    ids=["Gemma 4", "Kimi K3", "Inkling", "Muse", "Solar"],
)
def test_a_worker_separates_reasoning_content_and_a_call_made_of_special_tokens(
    spawn, faults, tmp_path, name, markers, parts
):
    faults()
    source = llama_cpp_source.template(name)
    client = spawn(tiny_models.write(tmp_path / "model.gguf", template=source, markers=markers))
    ids = {text: at for at, text in enumerate(markers, tiny_models.VOCABULARY)}
    pieces = re.split(f"({'|'.join(map(re.escape, markers))})", parts)
    messages = script(*(ids.get(each, each) for each in pieces if each), tiny_models.END)
    [choice] = ask(client, messages, chat_template_kwargs={"enable_thinking": True}).choices
    assert calls_of(choice) == [("weather", {"city": "Oslo", "days": 2})]
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm", "Wait")
