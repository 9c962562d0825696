"""Anthropic's Messages API, through its SDK and in plain HTTP."""

import base64
import json
import re

import anthropic
import psutil
import pytest

from tests.client.gateway.conftest import LONG_TEXT, OSLO, ROME, Place
from tests.engine.prompt.test_vision import picture
from tests.kit import HELLO, say, take

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "The weather", "input_schema": SCHEMA}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


def connect(gateway, **options):
    strict = {"api_key": "unused", "_strict_response_validation": True, "max_retries": 0}
    return anthropic.Anthropic(base_url=gateway.url.removesuffix("/v1"), **strict | options)


def text(value):
    return {"type": "text", "text": value}


def after_call(*content, **fields):
    result = {"type": "tool_result", "tool_use_id": CALL["id"], "content": [*content], **fields}
    return [*HELLO, {"role": "assistant", "content": [CALL]}, *say([result])]


def named_events(response):
    """Parse a stream, in which each event's name must be the type of its data."""
    events = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in events) == response.text
    assert all(json.loads(data)["type"] == name for name, data in events)
    return [json.loads(data) for _, data in events]


@pytest.fixture
def image(tmp_path):
    picture().save(path := tmp_path / "red.png")
    data = base64.b64encode(path.read_bytes()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


@pytest.fixture
def sdk(scripted):
    with connect(scripted) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    """Returns a request's message, which the SDK assembles if it is streamed."""

    def send(messages, **fields):
        fields = {"model": "tiny", "max_tokens": 200, "messages": messages} | fields
        if request.param == "whole":
            return sdk.messages.create(**fields)
        with sdk.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return send


@pytest.fixture
def prompt_of(scripted, sdk):
    """Checks that a request has as many prompt tokens as a native one. Returns what it ignored."""

    def check(native, model="tiny", **fields):
        response = sdk.messages.with_raw_response.count_tokens(model=model, **fields)
        assert response.parse().input_tokens == len(scripted.native.tokenize(model=model, **native))
        return response.headers.get("x-stoker-ignored")

    return check


def test_an_answer_has_its_text_and_the_counted_usage(scripted, sdk, ask):
    request = {"system": "Be brief.", "messages": say(scripted.prompt("Hi é"))}
    ask(**request)
    message = ask(**request)
    assert [(each.type, each.text) for each in message.content] == [("text", "Hi é")]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("tiny", "end_turn", None)
    count, usage = sdk.messages.count_tokens(model="tiny", **request).input_tokens, message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count - 1)
    assert usage.output_tokens == 6


def test_each_way_to_end_has_its_stop_reason(scripted, ask):
    def end(messages, **fields):
        message = ask(messages, **fields)
        return [each.text for each in message.content], message.stop_reason, message.stop_sequence

    letters = say(scripted.prompt("abcdef"))
    assert end(letters, stop_sequences=["x", "de"]) == (["abc"], "stop_sequence", "de")
    assert end(letters, max_tokens=2) == (["ab"], "max_tokens", None)
    assert end(letters, max_tokens=0) == ([], "max_tokens", None)
    assert end(say(scripted.prompt("z" * 55)), model="small")[1] == "model_context_window_exceeded"


def test_thinking_text_and_tool_calls_are_blocks_that_can_be_sent_back(scripted, ask):
    before = ["<think>", "Hmm", "</think>", "Wait.\n"]
    messages = say(scripted.call_prompt(OSLO, ROME, before=before))
    message = ask(messages, tools=[TOOL], thinking={"type": "adaptive"})
    thinking, words, *calls = message.content
    assert (thinking.thinking, words.text.strip()) == ("Hmm", "Wait.")
    assert thinking.signature
    assert [(each.name, each.input["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Rome"),
    ]
    assert (message.stop_reason, len({each.id for each in calls})) == ("tool_use", 2)
    results = [{"type": "tool_result", "tool_use_id": each.id} for each in calls]
    messages += [message.to_param(), *say([*results, text(scripted.prompt("Rain"))])]
    assert ask(messages, tools=[TOOL]).content[0].text == "Rain"


def test_a_budget_limits_the_thinking(scripted, ask):
    messages = say(scripted.prompt("<think>", "abcdefgh"))
    message = ask(messages, thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=8)
    assert message.content[0].thinking == "abc"
    message = ask(messages, thinking={"type": "disabled"}, max_tokens=8)
    assert "thinking" not in [each.type for each in message.content]


def test_tool_choice_forces_limits_and_forbids_calls(scripted, ask):
    def calls(messages, tool_choice, **fields):
        tools = [TOOL, {"name": "now", "input_schema": {"type": "object", "properties": {}}}]
        message = ask(messages, tools=tools, tool_choice=tool_choice, **fields)
        return [each.name for each in message.content if each.type == "tool_use"]

    twice = say(scripted.call_prompt(OSLO, ROME))
    assert calls(twice, {"type": "any", "disable_parallel_tool_use": True}) == ["weather"]
    assert calls(twice, {"type": "tool", "name": "now"}) == ["now"]
    assert calls(twice, {"type": "none"}, max_tokens=60) == []
    assert calls(twice, {"type": "auto"}, max_tokens=42) == ["weather"]  # Cut in its arguments.


def test_a_last_assistant_message_is_continued(scripted, sdk):
    messages = [*say(scripted.prompt("B)")), {"role": "assistant", "content": "It is ("}]
    message = sdk.messages.create(model="tiny", max_tokens=9, messages=messages)
    prompt = scripted.native.tokenize(model="tiny", messages=messages, continue_final_message=True)
    assert bytes(prompt[-7:]) == b"It is ("
    assert message.content[0].text == "B)"
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(prompt)


def test_the_sdk_parses_a_structured_output(scripted, sdk):
    messages = say(scripted.prompt('{"town": "Oslo"}'))  # The schema overrules the key.
    message = sdk.messages.parse(
        model="tiny", max_tokens=50, messages=messages, output_format=Place
    )
    assert message.parsed_output == Place(city="Oslo")


def test_a_stream_has_anthropics_events_and_survives_a_killed_worker(scripted, sdk):
    request = {"model": "tiny", "max_tokens": 500, "messages": say(scripted.prompt(LONG_TEXT))}
    stream = sdk.beta.messages.create(stream=True, **request)
    start, *events = take(stream, 3)
    scripted.kill_worker()
    block_start, *deltas, block_stop, end, stop = *events, *stream
    assert "".join(each.delta.text for each in deltas) == LONG_TEXT
    assert [each.type for each in (start, block_start, block_stop, end, stop)] == [
        "message_start",
        "content_block_start",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    prompt_tokens = end.usage.input_tokens + end.usage.cache_read_input_tokens
    assert start.message.usage.input_tokens == prompt_tokens
    assert (end.delta.stop_reason, end.usage.output_tokens) == ("end_turn", len(LONG_TEXT) + 1)


def test_a_silent_stream_pings_and_a_failed_one_ends_in_an_error(serve, faults):
    faults(seconds_per_step=0.01)
    toml = "http.drain_seconds = 0\nsupervisor.hang_seconds = 1000"
    gateway = serve(toml=toml).wait_until_ready()
    body = {"messages": HELLO, "max_tokens": 8000, "temperature": 0, "stream": True}
    response = gateway.open("/v1/messages", body).getresponse()
    (worker,) = psutil.Process(gateway.process.pid).children()
    worker.suspend()
    response.text = ""
    while "event: ping" not in response.text:
        response.text += response.readline().decode()
    gateway.process.terminate()
    worker.resume()
    response.text += response.read().decode()
    first, *_, last = named_events(response)
    error = {"type": "api_error", "message": "The gateway is shutting down"}
    assert (first["type"], last) == ("message_start", {"type": "error", "error": error})


def test_claude_codes_turns_share_their_prefix(scripted):
    def turn(billing, messages):
        cache = {"cache_control": {"type": "ephemeral"}}
        body = {
            "model": "tiny",
            "max_tokens": 1,
            "system": [text(f"x-anthropic-billing-header: cch={billing};"), text("Code.") | cache],
            "messages": messages,
            "tools": [TOOL | cache, {"type": "web_search_20250305", "name": "web_search"}],
            "metadata": {"user_id": billing},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "temperature": None,
        }
        response = scripted.fetch("/v1/messages?beta=true", body)
        ignored = response.headers["x-stoker-ignored"]
        assert ignored == "context_management, tools.web_search_20250305"
        return json.loads(response.text)["usage"]

    first = turn("a", [*HELLO, {"role": "system", "content": [text("Linux")]}])
    _, *later = after_call(text("Rain"))
    second = turn("b", [*HELLO, {"role": "system", "content": "Linux"}, *later])
    repeated = first["input_tokens"] + first["cache_read_input_tokens"]
    assert second["cache_read_input_tokens"] >= repeated


def test_documents_and_tool_results_reach_the_prompt(prompt_of):
    def native(*lines):
        call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        result = {"role": "tool", "tool_call_id": "a", "content": "\n".join(lines)}
        return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]}

    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    blocks = [
        {"type": "document", "title": "Title", "source": source},
        {"type": "document", "source": {"type": "content", "content": [text("Chunk")]}},
        {"type": "search_result", "title": "Hit", "source": "a.test", "content": [text("Quote")]},
    ]
    lines = ["Title", "Body", "Chunk", "Hit", "a.test", "Quote"]
    assert prompt_of(native(*lines), messages=after_call(*blocks)) is None
    assert prompt_of({"messages": say("\n".join(lines))}, messages=say(blocks)) is None
    assert prompt_of(native("Error:", "No"), messages=after_call(text("No"), is_error=True)) is None
    note = "[The document is left out, because the model cannot read its format.]"
    assert prompt_of(native(note), messages=after_call(PDF)) == "messages.content.document"
    trimmed = {"messages": say("The result of an earlier call to a tool:\nRain")}
    assert prompt_of(trimmed, messages=after_call(text("Rain"))[2:]) is None


def test_a_tools_image_is_seen_by_a_vision_model_and_does_not_fail_another(sdk, prompt_of, image):
    def send(model, messages):
        create = sdk.messages.with_raw_response.create
        return create(model=model, max_tokens=1, messages=messages).headers.get("x-stoker-ignored")

    def count(*content):
        return sdk.messages.count_tokens(model="vision", messages=after_call(*content)).input_tokens

    assert prompt_of({"messages": say([picture()])}, "vision", messages=say([image])) is None
    assert count(image, image) - count(image) == count(image) - count() > 0
    assert send("vision", after_call(image)) is None
    assert send("tiny", after_call(image)) == "messages.content.image"
    with pytest.raises(anthropic.BadRequestError, match="image"):
        send("tiny", say([image]))


def test_a_deferred_tool_is_offered_once_a_message_refers_to_it(sdk):
    def count(messages, *tools):
        return sdk.messages.count_tokens(model="tiny", messages=messages, tools=tools).input_tokens

    later = {"name": "later", "input_schema": SCHEMA}
    deferred, search = later | {"defer_loading": True}, "tool_search_tool_regex"
    assert count(HELLO, TOOL, deferred) == count(HELLO, TOOL) < count(HELLO, TOOL, later)
    assert count(HELLO, deferred, {"type": search, "name": search}) == count(HELLO, later)
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "later"}}
    for messages in (
        after_call({"type": "tool_reference", "tool_name": "later"}),
        [*HELLO, {"role": "system", "content": [addition]}],
    ):
        assert count(messages, TOOL, deferred) == count(messages, TOOL, later)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"top_p": 7}, "top_p"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, r"messages\[0\].*role"),
        ({"messages": say([{"text": "Hi"}])}, r"messages\[0\].content\[0\].*`type`"),
        ({"messages": say([text(3)])}, r"messages\[0\].content\[0\].*text"),
        ({"messages": say([CALL])}, "an assistant message"),
        ({"messages": say([PDF])}, "no PDF"),
        ({"messages": say([{"type": "image", "source": {"type": "url"}}])}, "no URL"),
        ({"tools": [{"name": "weather"}]}, r"tools\[0\].*input_schema"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        ({"thinking": {"type": "deep"}}, "thinking"),
        ({"model": "small", "messages": say("a" * 300)}, r"^prompt is too long: 319 tokens > 256 "),
    ],
)
def test_a_bad_request_is_told_its_fault(scripted, fields, message):
    body = {"messages": HELLO, "max_tokens": 5, "stream": True} | fields
    response = scripted.fetch("/v1/messages", body)
    error = json.loads(response.text)["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert re.search(message, error["message"])


def test_keys_limits_and_missing_things_have_anthropics_errors(serve):
    limits = "[limits]\nmax_frame_bytes = 4096\nmax_queue_bytes = 2048"
    gateway = serve("--api-key", "secret", toml=limits)
    request, key = {"model": "tiny", "max_tokens": 1, "messages": HELLO}, {"x_api_key": "secret"}
    for api_key, token in (("secret", "other"), ("other", "secret")):
        keys = {"x_api_key": api_key, "authorization": f"Bearer {token}"}
        assert gateway.fetch("/v1/messages", request, **keys).status == 200
    for status, kind, path, fields, headers in (
        (401, "authentication_error", "", {}, {"x_api_key": "other"}),
        (403, "permission_error", "", {}, key | {"origin": "https://other.test"}),
        (404, "not_found_error", "", {"model": "absent"}, key),
        (404, "not_found_error", "/batches", {}, key),
        (413, "request_too_large", "", {"system": "a" * 5000}, key),
        (429, "rate_limit_error", "/count_tokens", {"system": "a" * 3000}, key),
    ):
        response = gateway.fetch(f"/v1/messages{path}", request | fields, **headers)
        body = json.loads(response.text)
        assert (response.status, body["type"], body["error"]["type"]) == (status, "error", kind)
    sdk = connect(gateway, api_key="secret")
    message = sdk.messages.create(**request)
    assert message.id == f"msg_{message._request_id}"
    assert [(each.id, each.max_input_tokens) for each in sdk.models.list()] == [("tiny", 8192)]
    assert sdk.models.retrieve("tiny").display_name == "tiny"
    assert gateway.model_ids(authorization="Bearer secret") == ["tiny"]
