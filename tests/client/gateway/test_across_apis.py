"""What the gateway's APIs must do alike."""

import json
import uuid

import pytest

from stoker.gateway.lenient import read_request
from stoker_protocol.requests import ChatCompletionRequest
from tests.kit import HELLO, say

HEADER = "x-stoker-ignored"
IMAGE = "data:image/png;base64,AAAA"


def text():
    """A text that is in no cache."""
    return "".join(uuid.uuid4().hex for _ in range(4))


def messages_body():
    tools = [{"name": name, "description": text(), "input_schema": {}} for name in "ab"]
    roles = ["user", "assistant", "user"]
    return {
        "max_tokens": 1,
        "system": text(),
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, *tools],
        "messages": [{"role": role, "content": text()} for role in roles],
    }


def responses_body():
    a, b, c = ({"type": "function", "name": name, "description": text()} for name in "abc")
    return {
        "max_output_tokens": 1,
        "instructions": text(),
        "tools": [{"type": "web_search"}, {"type": "namespace", "name": "n", "tools": [a, b]}],
        "input": [
            {"type": "additional_tools", "tools": [c]},
            *say(text()),
            {"type": "function_call", "call_id": "1", "name": "c", "arguments": "{}"},
            {"type": "function_call", "call_id": "2", "name": "c", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": text()},
            {"type": "function_call_output", "call_id": "2", "output": text()},
        ],
    }


@pytest.mark.parametrize(
    ("make_body", "keys", "param"),
    [
        (messages_body, ["system"], "system"),
        (messages_body, ["tools", 2, "description"], "tools[2]"),
        (messages_body, ["messages", 1, "content"], "messages[1]"),
        (responses_body, ["instructions"], "instructions"),
        (responses_body, ["tools", 1, "tools", 1, "description"], "tools[1].tools[1]"),
        (responses_body, ["input", 0, "tools", 0, "description"], "input[0].tools[0]"),
        (responses_body, ["input", 4, "output"], "input[4]"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_cache_miss_is_named_by_its_path_in_the_body(scripted, make_body, keys, param, stream):
    route = "/v1/messages" if make_body is messages_body else "/v1/responses"
    body = part = make_body() | {"model": "tiny", "stream": stream}
    assert scripted.fetch(route, body).status == 200
    for key in keys[:-1]:
        part = part[key]
    part[keys[-1]] = "!" + part[keys[-1]]
    assert f'"cache_miss":{{"param":"{param}"' in scripted.fetch(route, body).text


CALLED = [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}]
LOOKED = [*HELLO, {"type": "function_call", "call_id": "1", "name": "look"}]


def chat_result(**fields):
    return {"messages": [*CALLED, {"role": "tool", **fields}]}


def output(part):
    return {"input": [*LOOKED, {"type": "function_call_output", "call_id": "1", "output": [part]}]}


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        (
            "/v1/chat/completions",
            chat_result(content=[{"type": "image_url", "image_url": IMAGE}]),
            "messages.content.image_url",
        ),
        ("/api/chat", chat_result(images=[IMAGE]), "messages.images"),
        ("/v1/responses", output({"type": "input_file"}), "input.output.input_file"),
        ("/v1/responses", output({"type": "input_image"}), "input.output.input_image"),
    ],
)
def test_a_tools_result_that_the_model_cannot_read_fails_no_chat(scripted, route, body, name):
    limit = {"options": {"num_predict": 1}} if route == "/api/chat" else {"max_tokens": 1}
    response = scripted.fetch(route, body | limit | {"model": "tiny"})
    assert (response.status, response.getheader(HEADER)) == (200, name)


def test_a_required_call_to_a_hosted_tool_becomes_an_answer(scripted):
    body = {"tools": [{"type": "web_search"}], "tool_choice": "required"}
    response = scripted.fetch("/v1/responses", body | {"input": scripted.prompt("Hello")})
    (message,) = json.loads(response.text)["output"]
    assert (message["type"], message["content"][0]["text"]) == ("message", "Hello")
    assert response.getheader(HEADER) == "tools.web_search, tool_choice"


def test_many_results_without_ids_are_matched_in_order():
    count = 60_000  # A search among all open calls for each result would take minutes.
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * count}
    body = {"messages": [called, *[{"role": "tool", "content": "b"}] * count]}
    called, *results = read_request(body, ChatCompletionRequest, lambda *_: None).messages
    assert [each.tool_call_id for each in results] == [each.id for each in called.tool_calls]
