import asyncio
import json
from contextlib import closing

import openai
import pydantic
import pytest

from tests.dialects import TOOLS
from tests.http_kit import Served, error_of, events, has_code
from tests.kit import HELLO, chat, fold, say
from tests.tiny_models import END

FIXED = {"seed": 1, "max_tokens": 30, "logit_bias": {str(END): -100}}


@pytest.fixture(scope="module")
def served(endpoint, models):
    """The gateway alone, in front of the shared worker."""
    with closing(Served("gateway", models["dense"], "--connect", endpoint)) as gateway:
        gateway.model = models["dense"]
        yield gateway.wait_until_ready()


def test_the_sdk_gets_what_a_native_client_does(served, client):
    expected, sdk = fold(chat(client, n=2, **FIXED)), served.sdk()
    request = {"model": served.model, "messages": HELLO, "n": 2, "logprobs": True, **FIXED}
    whole = sdk.chat.completions.create(top_logprobs=2, **request)
    assert {each.index: each.message.content for each in whole.choices} == expected.texts
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == expected.usage
    assert len(whole.choices[1].logprobs.content[0].top_logprobs) == 2

    async def stream():
        async with served.sdk(openai.AsyncOpenAI) as aio:
            usage = {"include_usage": True}
            return [
                c
                async for c in await aio.chat.completions.create(
                    stream=True, stream_options=usage, **request
                )
            ]

    *chunks, last = asyncio.run(stream())
    texts = {
        i: "".join(c.choices[0].delta.content for c in chunks if c.choices[0].index == i)
        for i in (0, 1)
    }
    assert (texts, last.choices, last.usage.completion_tokens) == (expected.texts, [], 60)


def test_text_completions(served, client):
    request = {"model": served.model, "prompt": ["a", "b"], "logprobs": 1, **FIXED}
    expected = [each.text for each in client.completions.create(**request).choices]
    assert [each.text for each in served.sdk().completions.create(**request).choices] == expected
    # The SDK's type for these chunks forbids the null `finish_reason` that OpenAI sends too.
    lenient = served.sdk(_strict_response_validation=False)
    choices = [chunk.choices[0] for chunk in lenient.completions.create(stream=True, **request)]
    assert ["".join(each.text for each in choices if each.index == i) for i in (0, 1)] == expected


def test_events_are_as_openai_sends_them(served):
    response = served.chat(stream=True, n=2, **FIXED)
    assert response.headers["content-type"].startswith("text/event-stream")
    chunks = events(response)
    assert len({(each["id"], each["created"], each["model"]) for each in chunks}) == 1
    assert chunks[0]["id"] == f"chatcmpl-{response.headers['x-request-id']}"
    assert 1e9 < chunks[0]["created"] < 1e10
    assert not any("usage" in each for each in chunks)
    for index in (0, 1):
        own = [choice for each in chunks for choice in each["choices"] if choice["index"] == index]
        assert own[0].keys() == {"index", "delta", "finish_reason", "logprobs"}
        assert [each["delta"].get("role") for each in own] == ["assistant"] + [None] * 29
        assert [each["finish_reason"] for each in own] == [None] * 29 + ["length"]


def test_requests_as_real_clients_send_them(served):
    unset = dict.fromkeys(["temperature", "n", "tools", "stream", "logprobs", "response_format"])
    inert = {"user": "u", "store": False, "metadata": {"a": "b"}, "tool_choice": "none"}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": "Yes.", "refusal": None, "tool_calls": None},
        {"role": "user", "content": "Hi", "name": "ada"},
    ]
    own = {"top_k": 1, "priority": "interactive", "ignore_eos": True}
    response = served.chat(
        messages=messages, stop="aaa", logit_bias={"97": 100}, **unset, **inert, **own
    )
    answer = json.loads(response.text)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == (
        "stop",
        3,
    )


def test_only_named_models_are_listed_and_served(served, models):
    sdk = served.sdk()
    assert [each.id for each in sdk.models.list()] == [served.model]
    assert sdk.models.retrieve(served.model).id == served.model
    for other in (models["hybrid"], "gpt-4o"):
        with pytest.raises(openai.NotFoundError, check=has_code("model_not_found")):
            sdk.models.retrieve(other)
        with pytest.raises(openai.NotFoundError, check=has_code("model_not_found")):
            sdk.chat.completions.create(model=other, messages=HELLO)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"messages": say("a" * 9000)}, "messages", "context_length_exceeded"),
        ({"top_p": 2}, "top_p", None),
        ({"logit_bias": {"9999": 1}}, "logit_bias", None),
        ({"verbosity": "high"}, "verbosity", None),
        ({"audio": {"voice": "a"}}, "audio", None),
        ({"n": 129}, "n", None),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(served, stream, body, param, code):
    response = served.chat(stream=stream, **body)
    error = error_of(response)
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"messages": NaN}'],
    ids=lambda body: repr(body[:9]),
)
def test_a_body_that_is_no_request_gets_a_400(served, body):
    response = served.fetch("/v1/chat/completions", body)
    assert (response.status, error_of(response)["type"]) == (400, "invalid_request_error")


def test_other_failures_have_openais_shape(served):
    for response, status in (
        (served.fetch("/v1/assistants"), 404),
        (served.fetch("/v1/completions"), 405),
        (served.fetch("/v1/completions", b"", content_length=str(2**30)), 413),
    ):
        assert (response.status, error_of(response)["type"]) == (status, "invalid_request_error")


def test_the_sdk_calls_tools_and_parses(served):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    chats, request = served.sdk().chat.completions, {"model": served.model, "seed": 1}
    parsed = chats.parse(messages=HELLO, response_format=Verdict, **request)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    request |= {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    [whole] = chats.create(messages=HELLO, **request).choices
    with chats.stream(messages=HELLO, **request) as stream:
        [streamed] = stream.get_final_completion().choices
    [call] = streamed.message.tool_calls
    assert call.function.arguments == whole.message.tool_calls[0].function.arguments
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls",) * 2
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    assert chats.create(messages=[*HELLO, streamed.message, result], **request).choices
