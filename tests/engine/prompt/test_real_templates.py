"""Renders every chat template in llama.cpp's source."""

import json
import re
from dataclasses import replace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from stoker_engine.prompt.chat import render_chat
from stoker_protocol.codec import validate
from stoker_protocol.requests import ChatCompletionRequest
from tests import llama_cpp_source, tiny_models
from tests.engine.parsing.test_tools import FLAT_SAMPLING, ask, calls_of, tool
from tests.model_families import TOOLS, capabilities_of

ARGUMENTS = {"city": 'A "b"', "days": 2}


def render(capabilities, *turns, **fields):
    messages = [{"role": role, "content": text, **dict(*more)} for role, text, *more in turns]
    body = validate({"messages": messages, **fields}, ChatCompletionRequest)
    return render_chat(body, 0, capabilities, lambda text, _: text)


def test_each_message_of_a_plain_chat_is_rendered_once(capabilities):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    turns = [(role, f"TEXT{at}") for at, role in enumerate(roles)]
    rendered = render(capabilities, *turns)
    assert [rendered.count(text) for _, text in turns] == [1] * len(turns)


def chat_of(kinds):
    """Return messages and the texts in them. A tool result answers the oldest open call."""
    turns, texts, ids, unanswered = [], [], [], []

    def text():
        texts.append(f"WORDS{len(texts)}.")
        return texts[-1]

    for kind in kinds:
        if "call" in kind:
            calls = []
            for _ in range(1 + ("calls" in kind)):
                ids.append(f"call_{len(ids)}")
                arguments = json.dumps({"city": text()})[: -2 if "cut" in kind else None]
                function = {"name": "weather", "arguments": arguments}
                calls.append({"id": ids[-1], "function": function})
            unanswered += ids[-len(calls) :]
            turns.append(("assistant", text() if "text" in kind else None, {"tool_calls": calls}))
        elif kind == "tool" and ids:
            answered = unanswered.pop(0) if unanswered else ids[-1]
            turns.append(("tool", text(), {"tool_call_id": answered}))
        elif kind == "thought":
            turns.append(("assistant", "", {"reasoning_content": "Hm."}))
        else:
            turns.append(("user" if kind == "tool" else kind, text()))
    return turns, texts


KINDS = ["system", "developer", "user", "assistant", "tool", "thought"]
KINDS += ["call", "calls", "cut call", "text and call"]


@settings(max_examples=25)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=8), has_tools=st.booleans())
@example(["system"], True)
@example(["user", "user"], False)
@example(["system", "call", "tool"], True)
@example(["system", "assistant", "user", "assistant"], False)
@example(["user", "cut call", "tool"], True)
@example(["user", "text and call", "tool", "assistant", "user"], True)
@example(["user", "calls", "tool", "user", "tool"], True)
def test_every_text_reaches_the_prompt_for_any_order_of_messages(capabilities, kinds, has_tools):
    turns, texts = chat_of(kinds)
    rendered = render(capabilities, *turns, tools=TOOLS if has_tools else [])
    assert [each for each in texts + ["The time"] * has_tools if each not in rendered] == []


def test_every_part_of_a_schema_reaches_the_prompt(capabilities):
    def record(key):
        return {"type": "object", "properties": {key: {"type": "string"}}}

    place = record("KEY_street")
    place["properties"] |= {"near": {"$ref": "#/$defs/Place"}, "zip": {"$ref": "#/definitions/Zip"}}
    properties = {
        "to": {"$ref": "#/$defs/Place"},
        "stops": {"type": "array", "items": record("KEY_item")},
        "maybe": {"anyOf": [record("KEY_option"), {"type": "null"}]},
        "unit": {"enum": ["KEY_enum"]},
        "mode": {"type": "string", "enum": ["KEY_mode"]},
        "anything": True,
    }
    defined = {"$defs": {"Place": place}, "definitions": {"Zip": {"const": "KEY_zip"}}}
    for schema in (
        {"properties": properties, "required": ["to", "unlisted"]} | defined,
        {"$ref": "#/$defs/Place"} | defined,
        {"anyOf": [record("KEY_a"), record("KEY_b")]},
    ):
        rendered = render(capabilities, ("user", "Go"), **tool(schema))
        assert set(re.findall(r"KEY_\w+", rendered)) == set(re.findall(r"KEY_\w+", str(schema)))
        assert "to: any" not in rendered


def test_tools_calls_and_results_reach_the_prompt(capabilities):
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    calls = [{"id": f"call_{i}", "function": function} for i in range(2)]
    results = [("tool", f"RESULT{i}", {"tool_call_id": f"call_{i}"}) for i in range(2)]
    turns = [("user", "QUESTION"), ("assistant", None, {"tool_calls": calls}), *results]
    rendered = render(capabilities, ("system", "RULES"), *turns, tools=TOOLS)
    assert all(each in rendered for each in ("RULES", "The time", "RESULT0", "RESULT1"))
    awkward = {
        "a": {"type": ["string", "null"]},
        "b": {"enum": [1, 2], "type": "integer", "default": 1},
    }
    assert "THEN" in render(capabilities, *turns, ("user", "THEN"), **tool({"properties": awkward}))


def test_the_generic_prompt_asks_for_an_answer_once_after_results_unless_the_user_speaks():
    capabilities = capabilities_of(llama_cpp_source.template("microsoft-Phi-3.5-mini-instruct"))

    def prompt(*kinds):
        return render(capabilities, *chat_of(["user", "calls", "tool", "tool", *kinds])[0])

    assert prompt().count("</tool_response>\nThe call is done.") == 1
    assert prompt("assistant", "user").startswith(prompt())
    assert "The call is done." not in prompt("user")


def test_the_grammar_of_each_call_syntax_produces_valid_calls(client, tmp_path):
    sources = map(llama_cpp_source.template, llama_cpp_source.chat_template_names())
    by_syntax = {
        replace(syntax, example=""): source
        for source in sorted(sources, key=len, reverse=True)
        if (syntax := capabilities_of(source).calls)
    }
    for source in by_syntax.values():
        client.reload(tiny_models.write(tmp_path / "model.gguf", template=source))
        one_call = {"tool_choice": "required", "parallel_tool_calls": False}
        for choice in ask(client, n=2, **one_call, **FLAT_SAMPLING).choices:
            assert calls_of(choice)
