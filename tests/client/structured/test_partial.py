"""Partial objects: the incremental JSON parser, and `parse(stream=True)`."""

import datetime
import json
from dataclasses import dataclass, field
from itertools import pairwise

import anyio
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.structured.partial_json import PartialJsonParser
from tests.kit import HELLO, eventually, is_idle, kill, only

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=15,
)


def leads_to(part, whole):
    """Whether `whole` is `part` with more at its end."""
    if isinstance(part, str):
        return whole.startswith(part)
    if isinstance(part, dict):
        keys, values = [*whole][: len(part)], [*whole.values()]
        return [*part] == keys and leads_to([*part.values()], values)
    if isinstance(part, list):
        last = len(part) - 1
        return not part or (part[:last] == whole[:last] and leads_to(part[last], whole[last]))
    return part == whole


@given(st.lists(VALUES), st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
def test_each_value_leads_to_the_next_however_the_text_is_split(value, escaped, indent, size):
    text, parser, seen = (
        json.dumps(value, ensure_ascii=escaped, indent=indent),
        PartialJsonParser(),
        [],
    )
    for start in range(0, len(text), size):
        parser.feed(text[start : start + size])
        seen.append(parser.value)
    assert seen[-1] == value
    assert all(map(leads_to, seen, seen[1:]))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", None),
        ('{"na', {}),
        ('{"name": ', {}),
        ('{"name": "Os', {"name": "Os"}),
        ('{"a": [{"b": 12', {"a": [{}]}),
        ('{"a": [12, tru', {"a": [12]}),
        ('["a\\', ["a"]),
        ('["a\\ud83d\\ude', ["a"]),
        ('"a]},\\"', 'a]},"'),
    ],
)
def test_only_what_is_certain_is_shown(text, value):
    (parser := PartialJsonParser()).feed(text)
    assert parser.value == value


@dataclass
class Draft:
    title: str = ""
    tags: list[str] = field(default_factory=list)


class Due(msgspec.Struct):
    day: datetime.date
    paid: bool


class Invoice(pydantic.BaseModel):
    total: int = pydantic.Field(ge=100, le=999)
    note: str = pydantic.Field(min_length=5, max_length=5)


@pytest.mark.parametrize("kind", [Due, Invoice, tuple[bool, Due], bool])
def test_a_stream_ends_with_the_object_that_parse_returns(client, kind):
    request = {"messages": HELLO, "response_format": kind, "seed": 1, "logit_bias": only("a")}
    usage = {"stream_options": {"include_usage": True}}
    *growing, last = client.chat.completions.parse(stream=True, **usage, **request)
    assert (last.done, last.value) == (True, client.chat.completions.parse(**request))
    assert not any(each.done for each in growing)
    assert all(leads_to(each.data, last.data) for each in growing)
    assert all(a.data != b.data for a, b in pairwise(growing))
    assert kind is bool or (len(growing) > 3 and growing[0].value is None)


def test_a_type_with_defaults_has_a_value_from_the_start(client):
    request = {"response_format": Draft, "logit_bias": only("tilea") | {ord("}"): -100}}
    stream = client.chat.completions.parse(messages=HELLO, stream=True, max_tokens=30, **request)
    seen = []
    with pytest.raises(stoker.InvalidAnswerError, match="length") as caught:
        seen.extend(stream)
    assert seen[0].value == Draft()
    assert all(each.value == Draft(**each.data) for each in seen)
    assert seen[-1].data
    assert len(caught.value.details["content"]) == 30
    eventually(lambda: is_idle(client))


def test_partial_objects_go_on_after_a_crash(spawn):
    client = spawn()
    request = {"messages": HELLO, "response_format": tuple[(Due,) * 40], "seed": 1}
    expected = [each.data for each in client.chat.completions.parse(stream=True, **request)]
    stream = client.chat.completions.parse(stream=True, **request)
    first = next(stream)
    kill(client)
    assert [each.data for each in (first, *stream)] == expected


def test_the_async_stream_has_the_same_partial_objects(client):
    request = {"messages": HELLO, "response_format": Due, "seed": 1, "stream": True}

    async def read():
        return [each async for each in await client.aio.chat.completions.parse(**request)]

    assert anyio.run(read) == list(client.chat.completions.parse(**request))


def test_create_says_where_a_class_or_a_function_belongs(client):
    for keywords in ({"response_format": Due}, {"response_format": list[int]}, {"tools": [kill]}):
        with pytest.raises(stoker.InvalidRequestError, match="a conversation takes both"):
            client.chat.completions.create(messages=HELLO, **keywords)
