"""OpenAI's API, through its SDK and in plain HTTP."""

import asyncio
import json
from contextlib import closing

import openai
import pydantic
import pytest

from tests import tiny_models
from tests.http_kit import GatewayProcess, error_of, events, has_code
from tests.kit import HELLO, chat, fold, say
from tests.model_families import TOOLS
from tests.tiny_models import END

FIXED = {"seed": 1, "max_tokens": 30, "logit_bias": {str(END): -100}}


@pytest.fixture(scope="module")
def gateway(endpoint, models):
    """A standalone gateway in front of the shared worker."""
    with closing(GatewayProcess("gateway", models["dense"], "--connect", endpoint)) as process:
        process.model = models["dense"]
        yield process.wait_until_ready()


def test_the_sdk_gets_the_same_chat_as_a_native_client(gateway, client):
    expected, sdk = fold(chat(client, n=2, **FIXED)), gateway.sdk()
    request = {"model": gateway.model, "messages": HELLO, "n": 2, "logprobs": True, **FIXED}
    whole = sdk.chat.completions.create(top_logprobs=2, **request)
    assert {each.index: each.message.content for each in whole.choices} == expected.texts
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == expected.usage
    assert len(whole.choices[1].logprobs.content[0].top_logprobs) == 2

    async def stream():
        async with gateway.sdk(openai.AsyncOpenAI) as aio:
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


def test_the_sdk_gets_the_same_text_completion_as_a_native_client(gateway, client):
    request = {"model": gateway.model, "prompt": ["a", "b"], "logprobs": 1, **FIXED}
    expected = [each.text for each in client.completions.create(**request).choices]
    assert [each.text for each in gateway.sdk().completions.create(**request).choices] == expected
    # The SDK's type for these chunks forbids the null `finish_reason` that OpenAI sends too.
    lenient = gateway.sdk(_strict_response_validation=False)
    choices = [chunk.choices[0] for chunk in lenient.completions.create(stream=True, **request)]
    assert ["".join(each.text for each in choices if each.index == i) for i in (0, 1)] == expected


def test_stream_events_have_openais_shape(gateway):
    response = gateway.chat(stream=True, n=2, **FIXED)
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


def test_null_and_inert_fields_of_real_clients_are_accepted(gateway):
    unset = dict.fromkeys(["temperature", "n", "tools", "stream", "logprobs", "response_format"])
    inert = {"user": "u", "store": False, "metadata": {"a": "b"}, "tool_choice": "none"}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": "Yes.", "refusal": None, "tool_calls": None},
        {"role": "user", "content": "Hi", "name": "ada"},
    ]
    own = {"top_k": 1, "priority": "interactive", "ignore_eos": True}
    response = gateway.chat(
        messages=messages, stop="aaa", logit_bias={"97": 100}, **unset, **inert, **own
    )
    answer = json.loads(response.text)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == (
        "stop",
        3,
    )


def test_only_configured_models_are_listed_and_served(gateway, models):
    sdk = gateway.sdk()
    assert [each.id for each in sdk.models.list()] == [gateway.model]
    assert sdk.models.retrieve(gateway.model).id == gateway.model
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
        ({"repeat_penalty": 0}, "repeat_penalty", None),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema", None),
        ({"n": 129}, "n", None),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(gateway, stream, body, param, code):
    response = gateway.chat(stream=stream, **body)
    error = error_of(response)
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"messages": NaN}'],
    ids=lambda body: repr(body[:9]),
)
def test_a_malformed_body_gets_a_400(gateway, body):
    response = gateway.fetch("/v1/chat/completions", body)
    assert (response.status, error_of(response)["type"]) == (400, "invalid_request_error")


def test_routing_and_size_errors_have_openais_shape(gateway):
    for response, status in (
        (gateway.fetch("/v1/assistants"), 404),
        (gateway.fetch("/v1/completions"), 405),
        (gateway.fetch("/v1/completions", b"", content_length=str(2**30)), 413),
    ):
        assert (response.status, error_of(response)["type"]) == (status, "invalid_request_error")


def test_the_sdks_tool_calls_and_structured_output_work(gateway):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    chats, request = gateway.sdk().chat.completions, {"model": gateway.model, "seed": 1}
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


def test_half_a_surrogate_pair_becomes_a_replacement_character(gateway):
    """Python's SDK cannot encode one, so it is given the body that JavaScript's would send."""
    body = rb'{"prompt": "cut here \ud83d, \ud83d\ude00", "echo": true, "max_tokens": 0}'
    answer = gateway.sdk().post("/completions", cast_to=object, content=body)
    assert answer["choices"][0]["text"] == "cut here \ufffd, 😀"
    cut, replaced = (gateway.chat(messages=say(f"cut {each}"), **FIXED) for each in "\ud83d\ufffd")
    assert json.loads(cut.text)["choices"] == json.loads(replaced.text)["choices"]


def test_reasoning_is_another_name_for_reasoning_content(cleanup, endpoint, tmp_path):
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    model = tiny_models.write(tmp_path / "thinks.gguf", "llama", template=template)
    thinking = GatewayProcess("gateway", model, "--connect", endpoint)
    create = cleanup.enter_context(closing(thinking)).sdk().chat.completions.create
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Sunny"}

    def ask(**past):
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call], **past}, result]
        answer = create(model=model, messages=messages, **FIXED)
        return answer.usage.prompt_tokens, answer.choices[0].message.content

    assert ask(reasoning="Check first.") == ask(reasoning_content="Check first.")
    assert ask(reasoning="Check first.")[0] == ask()[0] + len("Check first.")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(gateway, client, max_tokens):
    request = {"model": gateway.model, "prompt": "abc", "echo": True, "logprobs": 1}
    request |= FIXED | {"max_tokens": max_tokens}
    [native] = client.completions.create(**request).choices
    # The SDK's types forbid the null that OpenAI also sends for the first token.
    create = gateway.sdk(_strict_response_validation=False).completions.create
    [whole] = create(**request).choices
    streamed = [chunk.choices[0] for chunk in create(stream=True, **request)]
    assert whole.text == "".join(each.text for each in streamed) == native.text
    assert whole.text.startswith("abc")
    assert (whole.logprobs.tokens[:3], whole.logprobs.top_logprobs[0]) == (["a", "b", "c"], None)
    expected = pytest.approx([None, *native.logprobs.token_logprobs[1:]], abs=1e-3)
    assert whole.logprobs.token_logprobs == expected
    assert [p for each in streamed for p in each.logprobs.token_logprobs] == expected
    assert len(whole.logprobs.token_logprobs) == 3 + max_tokens
