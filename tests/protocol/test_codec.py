"""Encoding and decoding frames, including malformed and oversized ones."""

import json
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.api import keywords
from stoker_protocol import errors, value_limits
from stoker_protocol import messages as m
from stoker_protocol.codec import (
    BadFrameError,
    Encoding,
    decode_json,
    decode_request,
    decode_response,
    throw,
    validate,
)
from stoker_protocol.options import ChatOptions
from stoker_protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    Message,
    without_ignored_fields,
)
from stoker_protocol.settings import Limits

encodings = st.sampled_from(Encoding)
names = st.text(min_size=1, max_size=20)
chats = st.builds(
    m.ChatStreamInit,
    uuid=names,
    client_id=st.none() | names,
    content=st.builds(
        m.ChatParams,
        model_id=names,
        resume=st.none()
        | st.builds(
            m.Resume,
            seed=st.integers(0, m.SEED_LIMIT - 1),
            choices=st.lists(st.builds(m.ResumedChoice, st.lists(st.integers(0, 2**20)))),
        ),
        request=st.builds(
            ChatCompletionRequest,
            messages=st.lists(st.builds(Message, st.just("user"), st.text()), min_size=1),
            temperature=st.none() | st.floats(0, 100),
            logit_bias=st.none() | st.dictionaries(st.integers(0, 2**20), st.floats(-100, 100)),
            seed=st.none() | st.integers(-(2**63), 2**63 - 1),
            stop=st.none() | names | st.lists(names),
        ),
    ),
)
field_names = st.sampled_from(
    [*CompletionRequest.__struct_fields__, "request", "messages", "resume", "modelId", "after"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(field_names, inner),
    max_leaves=12,
)
kinds = st.sampled_from([each.__struct_config__.tag for each in m.WorkerRequest.__args__])


def refusal(frame, limits=None):
    with pytest.raises(BadFrameError) as caught:
        decode_request(frame, limits or Limits())
    return decode_response(caught.value.reply)


@given(chats, encodings)
def test_a_request_survives_the_round_trip(request, encoding):
    assert decode_request(encoding.encode(request), Limits()) == request


@given(chats, encodings, st.data())
def test_a_damaged_frame_decodes_or_gets_an_error_reply(request, encoding, data):
    frame = bytearray(encoding.encode(request))
    start = data.draw(st.integers(0, len(frame)))
    frame[start : start + data.draw(st.integers(0, 8))] = data.draw(st.binary(max_size=8))
    try:
        outcome = decode_request(bytes(frame), Limits())
    except BadFrameError as bad:
        outcome = decode_response(bad.reply)
    assert isinstance(outcome, m.Request | m.Throw)


@given(kinds, values, encodings)
def test_any_content_is_accepted_or_refused_with_its_uuid(kind, content, encoding):
    frame = encoding.encode({"kind": kind, "uuid": "mine", "content": content})
    try:
        outcome = decode_request(frame, Limits())
    except BadFrameError as bad:
        outcome = decode_response(bad.reply)
    assert outcome.uuid == "mine"


@pytest.mark.parametrize("depth", [65, 100_000])
def test_deep_nesting_is_refused_with_its_uuid(depth):
    reply = refusal(b'{"uuid": "a", "kind": "status", "x": %b}' % (b"[" * depth + b"]" * depth))
    assert (reply.uuid, reply.content.details) == ("a", {"limit": 64})


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize("uuid", ["a", "b" * 36])
def test_a_large_frame_is_refused_with_its_uuid(encoding, uuid):
    frame = encoding.encode({"kind": "status", "uuid": uuid, "x": "x" * 2000})
    reply = refusal(frame, Limits(max_frame_bytes=1024))
    assert (reply.uuid, reply.content.name) == (uuid, "RequestTooLargeError")


def test_fields_that_change_nothing_are_accepted():
    body = {"prompt": "a", "user": "u", "stop": None, "n": None, "echo": False, "metadata": {}}
    frame = json.dumps({"kind": "completionStreamInit", "uuid": "a", "content": {"request": body}})
    request = decode_request(frame.encode(), Limits())
    assert request.content.request == CompletionRequest(prompt="a")


def test_every_error_is_public_and_crosses_the_wire():
    classes = [each for each in vars(errors).values() if isinstance(each, type)]
    for kind in (each for each in classes if issubclass(each, errors.StokerError)):
        thrown = decode_response(msgspec.json.encode(throw("a", kind("why", limit=3)))).content
        error = errors.error_named(thrown.name, thrown.message, thrown.details)
        assert type(error) is getattr(stoker, kind.__name__)
        assert (str(error), error.details) == ("why", {"limit": 3})


@pytest.mark.parametrize(
    ("typed", "struct"),
    [
        (keywords.ChatCreateKeywords, ChatCompletionRequest),
        (keywords.CompletionKeywords, CompletionRequest),
        (keywords.ReloadKeywords, ChatOptions),
    ],
)
def test_the_typed_keywords_are_the_protocols_fields(typed, struct):
    client_side = {"on_token", "on_progress", "timeout", "extra_body", "user"}
    assert set(typed.__annotations__) - client_side == set(struct.__struct_fields__) - {"stream"}


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"cut here \ud83d", "cut here \ufffd"),
        (r"\uDE00 and \ud83d\ude00", "\ufffd and \U0001f600"),
        (r"\ud83d\ud83d\ude00\n", "\ufffd\U0001f600\n"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
)
def test_half_a_surrogate_pair_becomes_the_replacement_character(escaped, text):
    body = f'{{"messages": [{{"role": "user", "content": "{escaped}"}}]}}'
    frame = f'{{"kind": "chatCompletionStreamInit", "uuid": "a", "content": {{"request": {body}}}}}'
    expected = ChatCompletionRequest(messages=[Message("user", text)])
    assert validate(decode_json(body.encode(), Limits()), ChatCompletionRequest) == expected
    assert decode_request(frame.encode(), Limits()).content.request == expected


@pytest.mark.parametrize("other", [{}, {"reasoning_content": None}, {"reasoning_content": "Why."}])
def test_reasoning_is_another_name_for_reasoning_content(other):
    message = {"role": "assistant", "content": "", "reasoning": "Why."} | other
    body = without_ignored_fields({"messages": [message]})
    [read] = validate(body, ChatCompletionRequest).messages
    assert read == Message("assistant", "", reasoning_content="Why.")


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize(
    ("items", "limit"),
    [([{"role": "user", "content": ""}] * 170_000, 500_000), ([1] * 2_000_100, 2_000_000)],
    ids=["messages", "numbers"],
)
def test_too_many_values_are_refused_before_they_are_decoded(encoding, items, limit):
    frame = encoding.encode({"kind": "status", "x": items, "uuid": "last"})
    tracemalloc.start()
    reply = refusal(frame)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (reply.uuid, reply.content.name) == ("last", "RequestTooLargeError")
    assert (reply.content.details, peak < 8 * 2**20) == ({"limit": limit}, True)


def containers_and_keys(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(containers_and_keys, value.values()))
    return 1 + sum(map(containers_and_keys, value)) if isinstance(value, list) else 0


@given(
    st.recursive(
        st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text('\\"[{:,é', max_size=300),
        lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text('\\":'), inner),
    ),
    encodings,
    st.integers(0, 40),
)
def test_the_count_is_exact_whatever_the_strings_hold(value, encoding, shift):
    count = 1 + containers_and_keys(value)
    # The text puts the value across the boundary between two of the JSON scanner's blocks.
    frame = encoding.encode(["[" * (2**17 - shift), value])
    is_json = encoding is Encoding.JSON
    value_limits.refuse_too_many(frame, is_json=is_json, max_containers=count)
    with pytest.raises(errors.RequestTooLargeError):
        value_limits.refuse_too_many(frame, is_json=is_json, max_containers=count - 1)
