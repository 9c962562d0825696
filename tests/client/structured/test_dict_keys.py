"""`parse` and `act` with dicts whose keys are not plain strings."""

import dataclasses
import datetime
import decimal
import enum
import re
import uuid
from typing import Annotated, Literal, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Meta

import stoker
from stoker.structured.typed_output import TypeAdapter
from tests.kit import HELLO
from tests.tiny_models import END

# The high temperature flattens the random model's distribution, and the logit bias makes it write
# one key and then stop.
SAMPLING = {"temperature": 5, "max_tokens": 3000}
SAMPLING |= {"logit_bias": {END: 25, ord('"'): 30, ord(","): -30} | dict.fromkeys(b" \t\r\n", -50)}


# The sample types have no docstrings, because a docstring would become part of their schemas.
class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


KEYS = [int, float, Colour, Level, uuid.UUID, decimal.Decimal]
KEYS += [datetime.date, datetime.datetime, datetime.time, datetime.timedelta]


def parse(client, kind, seed=1):
    return client.chat.completions.parse(
        messages=HELLO, response_format=kind, seed=seed, **SAMPLING
    )


@pytest.mark.parametrize("key", KEYS)
def test_keys_come_back_as_their_type(client, key):
    model = pydantic.create_model("Model", counts=(dict[key, bool], ...))
    for seed in range(3):
        for counts in (parse(client, dict[key, bool], seed), parse(client, model, seed).counts):
            assert {*map(type, counts)} == {key}


def test_keys_satisfy_their_constraints(client):
    for key, allowed in [
        (Annotated[int, Meta(gt=1987, le=2003)], range(1988, 2004)),
        (Literal[3, 40], (3, 40)),
        (Level | None, Level),
    ]:
        assert next(iter(parse(client, dict[key, bool]))) in allowed
    assert len(next(iter(parse(client, dict[Annotated[str, Meta(min_length=2)], bool])))) >= 2

    class Model(pydantic.BaseModel):
        flags: dict[bool, bool]
        codes: dict[Annotated[str, pydantic.Field(pattern="^x[0-9]$")], bool]
        either: dict[Colour | pydantic.PositiveInt, bool]

    answer = parse(client, Model)
    assert answer.flags
    assert re.fullmatch(r"x\d", next(iter(answer.codes)))
    assert answer.either


class Pair(NamedTuple):
    name: bool
    counts: dict[int, bool]


class Row(msgspec.Struct, array_like=True, tag=True):
    counts: dict[int, bool]


class Left(msgspec.Struct, tag=True, rename="camel"):
    some_counts: dict[int, bool]


class Right(msgspec.Struct, tag=True):
    counts: dict[int, dict[int, bool]]


class Typed(TypedDict):
    counts: dict[int, bool]


@dataclasses.dataclass
class Tree:
    counts: dict[int, bool] | None
    children: "list[Tree]"


@pytest.mark.parametrize(
    ("kind", "dicts"),
    [
        (tuple[Pair, Row, Typed], 3),
        (Left | None | list[dict[int, bool]] | Right, 4),
        (Annotated[Tree, Meta(title="Top")], 1),
    ],
)
def test_every_dict_is_found_however_it_is_nested(kind, dicts):
    assert str(TypeAdapter(kind, "response_format").schema).count("propertyNames") == dicts


@given(st.integers(-1200, 1200), st.integers(0, 1500))
def test_the_pattern_for_an_integer_range_matches_exactly_that_range(low, width):
    kind = dict[Annotated[int, Meta(ge=low, le=low + width)], bool]
    pattern = re.compile(TypeAdapter(kind, "response_format").schema["propertyNames"]["pattern"])
    allowed = [each for each in range(-1300, 2800) if pattern.search(str(each))]
    assert allowed == [*range(low, low + width + 1)]


def test_a_tool_gets_its_keys_as_their_type(client):
    seen = []

    def tally(counts: dict[int, bool], owners: dict[uuid.UUID, bool]):
        seen.append([{*map(type, counts)}, {*map(type, owners)}])

    client.act(
        HELLO,
        [tally],
        tool_choice="required",
        parallel_tool_calls=False,
        max_rounds=1,
        seed=1,
        **SAMPLING,
    )
    assert seen == [[{int}, {uuid.UUID}]]


def test_a_key_that_json_cannot_hold_is_refused_before_any_request(client):
    model = pydantic.create_model("Model", grid=(dict[tuple[int, int], bool], ...))
    for kind in (dict[tuple[int, int], bool], dict[bool, bool], model):
        with pytest.raises(stoker.InvalidRequestError, match="key cannot be"):
            parse(client, kind)
