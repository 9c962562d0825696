"""The OpenAI routes take what real clients send, and say what they leave out."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.gateway.custom_tools import InputDecoder, as_arguments, input_of
from stoker.gateway.lenient import read_request
from stoker.gateway.openai import OpenAIAdapter
from stoker_protocol.codec import validate
from stoker_protocol.requests import ChatCompletionRequest, CompletionRequest
from stoker_protocol.settings import Limits
from tests.client.gateway.conftest import LONG_TEXT, OSLO, ROME, Place
from tests.engine.output.test_detokenizer import split_at
from tests.http_kit import events
from tests.kit import HELLO, say

HEADER = "x-stoker-ignored"
SCHEMA = Place.model_json_schema()
WEATHER = {"name": "weather", "parameters": SCHEMA}
TOOL, NOW = ({"type": "function", "function": each} for each in (WEATHER, {"name": "now"}))
NAMED = {"type": "function", "function": {"name": "weather"}}
AS_JSON = {"response_format": {"type": "json_object", "schema": SCHEMA}}


def called(*calls):
    """An assistant message, from the id, name and arguments of each call."""
    listed = [{"id": i, "function": {"name": n, "arguments": a}} for i, n, a in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def result(call_id, content="Rain", **more):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **more}


def text_parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


# What a client sends, the strict request that it means, and the names that are reported.
FORMS = [
    ({"verbosity": "low", "store": True, "metadata": {}, "service_tier": "flex"}, {}, []),
    ({"prompt_cache_key": "a", "cache_prompt": True, "mirostat": None}, {}, []),
    ({"mirostat": 2, "audio": {"voice": "a"}}, {}, ["mirostat", "audio"]),
    ({"top_p": 0, "top_k": 40}, {"top_k": 1}, []),
    ({"top_k": -1, "max_tokens": -1, "seed": -1}, {"top_k": 0}, []),
    ({"stop": ["", "a"]}, {"stop": ["a"]}, []),
    ({"repeat_penalty": 1.1, "n_predict": 5}, {"repetition_penalty": 1.1, "max_tokens": 5}, []),
    ({"n_predict": -1}, {}, []),
    ({"n_predict": 5, "max_tokens": 7}, {"max_tokens": 7}, ["n_predict"]),
    ({"grammar": "", "json_schema": SCHEMA}, AS_JSON, []),
    ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, AS_JSON, []),
    ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, AS_JSON, []),
    (
        {"grammar": "root ::= [a]"},
        {"response_format": {"type": "grammar", "grammar": "root ::= [a]"}},
        [],
    ),
    ({"guided_choice": ["a"]}, {"response_format": {"type": "choice", "choices": ["a"]}}, []),
    ({"think": False}, {"reasoning_effort": "none"}, []),
    ({"think": "high"}, {"reasoning_effort": "high"}, []),
    ({"enable_thinking": True}, {"reasoning_effort": "medium"}, []),
    ({"think": False, "reasoning_effort": "low"}, {"reasoning_effort": "low"}, ["think"]),
    (
        {"reasoning": {"effort": "low", "exclude": True}},
        {"reasoning_effort": "low"},
        ["reasoning.exclude"],
    ),
    (
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"reasoning_effort": "medium", "max_reasoning_tokens": 9},
        [],
    ),
    (
        {"tools": [{"type": "web_search"}, TOOL | {"cache_control": {}}], "tool_choice": "any"},
        {"tools": [TOOL], "tool_choice": "required"},
        ["tools.web_search", "tools.cache_control"],
    ),
    (
        {"tools": [{"type": "web_search"}], "tool_choice": "required"},
        {},
        ["tools.web_search", "tool_choice"],
    ),
    ({"tool_choice": {"type": "file_search"}}, {}, ["tool_choice.file_search"]),
    (
        {"functions": [WEATHER], "function_call": {"name": "weather"}},
        {"tools": [TOOL], "tool_choice": NAMED, "parallel_tool_calls": False},
        [],
    ),
    (
        {"functions": [WEATHER], "function_call": "none"},
        {"tools": [TOOL], "tool_choice": "none", "parallel_tool_calls": False},
        [],
    ),
    (
        {
            "messages": [
                {"role": "system", "content": None, "cache_control": {"type": "ephemeral"}},
                {"role": "assistant", "content": None, "refusal": "No.", "id": "1"},
                {"role": "user", "content": ["a", {"type": "input_text", "text": "b"}], "id": "2"},
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, "c"]},
            ]
        },
        {
            "messages": [
                {"role": "system", "content": ""},
                {"role": "assistant", "content": "No."},
                {"role": "user", "content": text_parts("a", "b")},
                {"role": "assistant", "content": text_parts("c"), "reasoning_content": "Hm."},
            ]
        },
        ["messages.cache_control", "messages.id"],
    ),
    (
        {
            "messages": [
                called((None, "weather", {"city": "Oslo"}), (None, "now", None)),
                result(None, {"hour": 3}, name="now"),
                result(None),
                result("trimmed", name="now"),
            ]
        },
        {
            "messages": [
                called(("call_0_0", *OSLO), ("call_0_1", "now", "")),
                result("call_0_1", '{"hour": 3}', name="now"),
                result("call_0_0"),
                *say(text_parts("The result of an earlier call to now:", "Rain")),
            ]
        },
        [],
    ),
]


@pytest.mark.parametrize(("sent", "meant", "reported"), FORMS)
def test_a_clients_form_means_the_strict_request(sent, meant, reported):
    adapter = OpenAIAdapter(ChatCompletionRequest, "id")
    request = adapter.parse(json.dumps({"messages": HELLO} | sent).encode(), Limits())
    assert request == validate({"messages": HELLO} | meant, ChatCompletionRequest)
    assert adapter.ignored == reported


def test_a_text_completion_reports_the_fields_of_a_chat():
    reported, body = [], {"prompt": "a", "n_predict": 3, "think": True, "tools": [TOOL]}
    request = read_request(body, CompletionRequest, lambda *names: reported.extend(names))
    assert (request, reported) == (CompletionRequest(prompt="a", max_tokens=3), ["think", "tools"])


def places_in(value):
    """Yield each container in a value with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def custom(name, **more):
    return {"type": "custom", "custom": {"name": name, **more}}


def grammar(syntax, definition):
    return {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_a_value_of_the_wrong_type_is_never_an_internal_error():
    tools = [custom("run", format=grammar("regex", "a")), TOOL]
    past = {"role": "assistant", "tool_calls": [custom("run", input="a") | {"id": "1"}]}
    bodies = [sent for sent, _, _ in FORMS] + [
        {"tools": tools, "tool_choice": allowing("auto", custom("run"))},
        {"messages": [past, {"role": "assistant", "function_call": {"name": "now"}}]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
    ]
    for body in json.loads(json.dumps([{"messages": HELLO} | each for each in bodies])):
        for container, key in [*places_in(body)]:
            original = container[key]
            for container[key] in (None, True, 0, -1.5, "", "a", [], [[]], {}, {"a": {}}):
                with suppress(stoker.InvalidRequestError):
                    adapter = OpenAIAdapter(ChatCompletionRequest, "id")
                    request = adapter.parse(json.dumps(body).encode(), Limits())
                    assert isinstance(request, ChatCompletionRequest)
            container[key] = original


@settings(max_examples=200)
@given(st.text() | st.text('\\"\n😀u'), st.booleans(), st.lists(st.integers(0, 60)))
def test_a_custom_tools_input_is_decoded_however_its_arguments_are_split(text, ascii, points):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii)
    assert "".join(map(InputDecoder().feed, split_at(arguments, points))) == text
    assert all(text.startswith(input_of(arguments[:end])) for end in points)
    assert input_of(as_arguments(text)) == text


def test_ignored_fields_are_named_in_a_bounded_header_and_logged_once(serve):
    gateway = serve().wait_until_ready()
    assert HEADER not in gateway.chat(max_tokens=1, verbosity="low").headers
    for stream in (False, True):
        response = gateway.chat(max_tokens=1, stream=stream, typical_p=1, **{"a\r\nb, é": 1})
        assert response.status == 200
        assert response.headers[HEADER] == "typical_p, a%0D%0Ab%2C%20%C3%A9"
    many = gateway.chat(max_tokens=1, typical_p=1, **{f"{i}{'é' * 500}": 1 for i in range(500)})
    assert (len(many.headers[HEADER]) < 3000, many.headers[HEADER][-5:]) == (True, ", ...")
    assert gateway.logged("ignoring").endswith("ignoring typical_p, a%0D%0Ab%2C%20%C3%A9\n")
    assert "ignoring 0%C3%A9" in gateway.logged("ignoring")


def test_the_other_routes_are_lenient_and_the_native_api_is_not(scripted):
    for path, body in (
        ("/v1/completions", {"model": "tiny", "prompt": "a", "n_predict": 1}),
        ("/v1/embeddings", {"input": "a", "user": "u"}),
    ):
        response = scripted.fetch(path, body | {"keep_alive": "5m"})
        assert (response.status, response.headers[HEADER]) == (200, "keep_alive")
    for extra in ({"n_predict": 1}, {"top_p": 0}, {"tools": [custom("run")]}):
        with pytest.raises(stoker.InvalidRequestError):
            scripted.native.chat.completions.create(messages=HELLO, extra_body=extra)


def test_each_model_is_listed_with_its_context_size_and_capabilities(scripted):
    models = {each.id: each for each in scripted.sdk().models.list()}
    assert {name: each.capabilities for name, each in models.items()} == {
        "tiny": ["completion", "chat", "tools", "reasoning"],
        "small": ["completion", "chat", "tools"],
        "vision": ["completion", "chat", "tools", "vision"],
        "base": ["completion", "fill_in_the_middle"],
        "embedder": ["embeddings"],
    }
    assert (models["small"].context_length, models["small"].max_model_len) == (256, 256)


def test_a_custom_tool_gets_raw_text_beside_a_function_call(scripted):
    text, create = 'print("é\\n")\n', scripted.sdk().chat.completions.create
    question = say(scripted.call_prompt(("run", as_arguments(text)), OSLO))
    request = {"model": "tiny", "tools": [custom("run"), TOOL]}
    [choice] = create(messages=question, **request).choices
    run, weather = choice.message.tool_calls
    assert (run.type, run.custom.name, run.custom.input) == ("custom", "run", text)
    assert (weather.function.arguments, choice.finish_reason) == (OSLO[1], "tool_calls")
    # The SDK's type for a chunk lacks the custom calls that OpenAI streams.
    chunks = events(scripted.chat(messages=question, stream=True, **request))
    deltas = [c for each in chunks for c in each["choices"][0]["delta"].get("tool_calls", ())]
    first, *rest = [each for each in deltas if each["index"] == 0]
    assert first.keys() == {"index", "id", "type", "custom"}
    assert (first["type"], first["custom"]["name"]) == ("custom", "run")
    assert "".join(each["custom"]["input"] for each in [first, *rest]) == text
    results = [result(run.id), result(weather.id, scripted.prompt("Done"))]
    answer = create(messages=[*question, choice.message, *results], **request)
    assert answer.choices[0].message.content == "Done"


@pytest.mark.parametrize(
    "format",
    [
        grammar("regex", r'("[a-c]"\n){2}'),
        grammar("lark", 'start: line~2\nline: "\\"" /[a-c]/ "\\"" LF\n%import common.LF'),
    ],
)
def test_a_custom_tools_input_matches_its_grammar(scripted, format):
    tools, create = [TOOL, custom("run", format=format)], scripted.sdk().chat.completions.create
    forced = {"tools": tools, "tool_choice": custom("run"), "reasoning_effort": "none"}
    for choice in create(model="vision", messages=HELLO, n=3, seed=1, **forced).choices:
        assert re.fullmatch(r'("[a-c]"\n){2}', choice.message.tool_calls[0].custom.input)


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_as_it_is(scripted):
    question, create = say(scripted.call_prompt(OSLO)), scripted.sdk().chat.completions.create
    request = {"model": "tiny", "messages": question, "tools": [TOOL, NOW], "max_tokens": 200}
    free = create(**request)
    limited = create(tool_choice=allowing("required", NOW), parallel_tool_calls=False, **request)
    names = [each.choices[0].message.tool_calls[0].function.name for each in (free, limited)]
    assert (names, limited.usage.prompt_tokens) == (["weather", "now"], free.usage.prompt_tokens)
    assert scripted.chat(tool_choice=allowing("auto", custom("absent")), **request).status == 400


def test_the_old_functions_get_one_function_call(scripted):
    question, chats = say(scripted.call_prompt(OSLO, ROME)), scripted.sdk().chat.completions
    request = {"model": "tiny", "functions": [WEATHER]}
    [whole] = chats.create(messages=question, **request).choices
    with chats.stream(messages=question, **request) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        call = choice.message.function_call
        assert (call.name, call.arguments) == OSLO
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    reply = {"role": "function", "name": "weather", "content": scripted.prompt("Rain")}
    answer = chats.create(messages=[*question, whole.message, reply], **request)
    assert answer.choices[0].message.content == "Rain"


def test_the_sdks_streamed_call_is_unchanged_by_a_worker_crash(scripted):
    arguments, chats = json.dumps({"city": LONG_TEXT}), scripted.sdk().chat.completions
    question = say(scripted.call_prompt(("weather", arguments)))
    with chats.stream(model="tiny", messages=question, tools=[TOOL]) as stream:
        next(each for each in stream if each.type == "tool_calls.function.arguments.delta")
        scripted.kill_worker()
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.arguments == arguments
