import dataclasses
import enum
import json
import re
from typing import Annotated, Literal

import anyio
import jsonschema
import msgspec
import pydantic
import pytest

import stoker
from tests import model_families
from tests.kit import ENDLESS, HELLO, chat, fold, kill, only, script, take

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 6},
        "age": {"type": "integer", "minimum": -3, "maximum": 120},
        "born": {"type": "string", "format": "date"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "é\n"]}, {"type": "null"}]}},
}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}


def answers(client, response_format, n=12, **keywords):
    keywords = {"messages": HELLO, "seed": 1, "max_tokens": 300} | keywords
    choices = client.chat.completions.create(
        response_format=response_format, n=n, **keywords
    ).choices
    assert {each.finish_reason for each in choices} == {"stop"}
    return [each.message.content for each in choices]


def test_guided_answers_are_valid_and_do_not_affect_a_concurrent_answer(client, each_model):
    plain = fold(chat(client, model=each_model, seed=2, max_tokens=60))
    concurrent = chat(client, model=each_model, seed=2, max_tokens=60)
    texts = answers(client, schema(PERSON), model=each_model)
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)
    assert len(set(texts)) > 6
    assert fold(concurrent) == plain


@pytest.mark.parametrize(
    ("response_format", "expected"),
    [
        ({"type": "regex", "regex": r"^\d{2}/[a-c]+\$$"}, r"[0-9]{2}/[a-c]+\$"),
        ({"type": "choice", "choices": ["a.b", "a", "", "é/\n"]}, r"a\.b|a||é/\n"),
        ({"type": "grammar", "grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"type": "grammar", "grammar": 'root ::= d "-" d\nd ::= [0-9]'}, r"\d-\d"),
        ({"type": "json_object", "schema": '{"enum": [1, 2]}'}, "1|2"),
    ],
)
def test_regex_choice_grammar_and_json_object_formats_are_enforced(
    client, response_format, expected
):
    for text in answers(client, response_format):
        assert re.fullmatch(expected, text)
    text = (
        client.completions.create(prompt="a", response_format=response_format, seed=1)
        .choices[0]
        .text
    )
    assert re.fullmatch(expected, text)


@pytest.mark.parametrize(
    ("given", "tried"),
    [
        ({"type": "object", "properties": {"é": {"type": "null"}}}, '{"\\u00e9": 1}'),
        ({"type": "string", "format": "date"}, '"2023-02-29"'),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, '{"b": 1}'),
    ],
)
def test_the_answer_is_valid_even_if_the_model_prefers_an_invalid_one(spawn, faults, given, tried):
    faults()
    ends = dict.fromkeys(b'":1}', 8) | {125: 9}
    [text] = answers(spawn(), schema(given), 1, messages=script(tried), logit_bias=ends)
    jsonschema.validate(json.loads(text), given, format_checker=jsonschema.FormatChecker())


def test_json_whitespace_is_fixed(client):
    bias = only(" \n\t") | dict.fromkeys(b'"}', 60)
    assert answers(client, {"type": "json_object"}, 1, logit_bias=bias | {125: 90}) == ["{}"]
    flexible = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    flexible["x-guidance"] = {"whitespace_flexible": True}
    assert answers(client, schema(flexible), 1, logit_bias=bias) == ["[1, 1]"]


def test_fast_forwarding_saves_steps_and_matches_masked_sampling(spawn):
    client, progress = spawn(), []
    fields = {f"a_long_name_{i}": {"type": "boolean"} for i in range(12)}
    form = schema({"properties": fields, "required": [*fields], "additionalProperties": False})
    form["json_schema"]["schema"]["type"] = "object"
    quick = answers(client, form, 1, on_progress=progress.append)
    assert client.status().counters.steps <= 15
    assert max(each.total for each in progress) == 24
    assert answers(client, form, 1, logprobs=True) == quick


def test_a_stop_string_that_truncates_the_format_finishes_with_length(client):
    def end(regex):
        response_format = {"type": "regex", "regex": regex}
        answer = fold(chat(client, response_format=response_format, stop=",", logit_bias=only(",")))
        return answer.texts[0], answer.finishes[0]

    assert (end("ab,c"), end("ab(,c)?")) == (("ab", "length"), ("ab", "stop"))


def test_control_tokens_are_not_allowed_inside_a_json_string(client, tmp_path):
    model, ids = model_families.write(tmp_path, "Mistral")
    bias = dict.fromkeys([*ids.values(), 257], 100)
    response_format = schema({"type": "string", "minLength": 20, "maxLength": 20})
    [text] = answers(client, response_format, 1, model=model, logit_bias=bias)
    assert len(json.loads(text)) == 20


def test_a_guided_answer_is_unchanged_by_a_worker_crash(spawn):
    client = spawn()
    many = schema({"type": "array", "items": PERSON, "minItems": 15, "$defs": PERSON["$defs"]})
    keywords = {"response_format": many, "seed": 5, "max_tokens": 700}
    expected, stream = fold(chat(client, **keywords)), chat(client, **keywords)
    chunks = take(stream, 3)
    kill(client)
    assert fold([*chunks, *stream]) == expected


def references(length):
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return links["0"] | {"$defs": links}


def chain(length):
    return "start: R0\n" + "".join(f"R{i}:R{i + 1}\n" for i in range(length))


@pytest.mark.parametrize(
    ("response_format", "path", "cause"),
    [
        (schema({"type": "strng"}), "schema", "strng"),
        (
            schema({"properties": {"a": {}, "b": {"items": {"uniqueItems": True}}}}),
            "schema.properties.b.items",
            "uniqueItems",
        ),
        (
            schema({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"format": "zz"}}}),
            "schema.$defs.a",
            "zz",
        ),
        (schema({"not": {}, "x-guidance": {"lenient": True}}), "schema", "not"),
        (
            schema({"anyOf": [{"type": "null"}, {"pattern": "(?=a)"}]}),
            "schema.anyOf[1]",
            "look-around",
        ),
        (schema({"$ref": "#"}), "schema", "cannot be enforced"),
        (schema({"properties": {f"{i}": {} for i in range(9000)}}), "schema", "4000 keys"),
        ({"type": "grammar", "grammar": chain(9000)}, "grammar", "500 rules"),
        ({"type": "grammar", "grammar": chain(200)}, "grammar", "R200"),
        (schema(references(1900)), "schema", "1900"),
        (schema({"enum": [f"{i}" for i in range(50_000)]}), "schema", "limit"),
        ({"type": "regex", "regex": "a("}, "regex", "unclosed"),
        ({"type": "choice", "choices": []}, "choices", "length"),
        ({"type": "grammar", "grammar": "start: missing"}, "grammar", "missing"),
        ({"type": "grammar", "grammar": "root ::= missing"}, "grammar", "missing"),
        ({"type": "grammar", "grammar": "start: " + "(" * 9000}, "grammar", "cannot be"),
        ({"type": "grammar", "grammar": "root ::= " + "(" * 9000}, "grammar", "cannot be"),
        (
            {
                "type": "grammar",
                "grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}',
            },
            "grammar",
            "not",
        ),
        ({"type": "yaml"}, "type", "yaml"),
    ],
)
def test_an_unenforceable_format_is_rejected_with_the_path_of_the_problem(
    client, response_format, path, cause
):
    concurrent = chat(client, **ENDLESS)
    with pytest.raises(stoker.InvalidRequestError, match=cause) as refused:
        fold(chat(client, response_format=response_format))
    assert refused.value.details["param"].endswith(f".{path}")
    assert take(concurrent, 200)


def test_a_grammar_that_proves_too_complex_fails_its_own_request(client):
    endless = schema({"type": "array", "items": {"const": 1}, "minItems": 10**9})
    with pytest.raises(stoker.InvalidRequestError, match="cannot go on"):
        fold(chat(client, response_format=endless))


def test_a_grammar_that_fails_in_mid_answer_is_not_logged_as_an_error(spawn, tmp_path):
    client = spawn(config={"log_level": "INFO"}, log_file=tmp_path / "log")
    long_forced_run = {"type": "regex", "regex": "[xy]a{30000}"}
    with pytest.raises(stoker.InvalidRequestError, match="cannot go on"):
        fold(chat(client, response_format=long_forced_run, n=64, max_tokens=3))
    client.close()
    log = (tmp_path / "log").read_text()
    assert "cannot go on" in log
    assert "ERROR" not in log


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Struct(msgspec.Struct):
    colour: Colour
    sizes: Annotated[set[Literal[1, 2]], msgspec.Meta(max_length=3)]


@dataclasses.dataclass
class Data:
    inner: Struct
    on: bool = False


class Inner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=3)


class Model(pydantic.BaseModel):
    colour: Colour
    inner: Inner | None


@pytest.mark.parametrize("kind", [Struct, Data, Model])
def test_parse_returns_an_instance(client, kind):
    keywords = {"messages": HELLO, "response_format": kind, "seed": 4}
    parsed = client.chat.completions.parse(**keywords)
    assert type(parsed) is kind
    assert anyio.run(lambda: client.aio.chat.completions.parse(**keywords)) == parsed


def test_parse_raises_an_error_that_names_the_cause(client):
    class AlwaysInvalid(pydantic.BaseModel):
        on: bool

        @pydantic.field_validator("on")
        def refuse(cls, _):
            raise ValueError("never")

    with pytest.raises(stoker.InvalidAnswerError, match="cut short") as short:
        client.chat.completions.parse(messages=HELLO, response_format=Struct, max_tokens=4)
    assert short.value.details == {"content": '{"co', "finish_reason": "length"}
    with pytest.raises(stoker.InvalidAnswerError, match="never"):
        client.chat.completions.parse(messages=HELLO, response_format=AlwaysInvalid)
    with pytest.raises(stoker.InvalidRequestError, match="response_format"):
        client.chat.completions.parse(messages=HELLO, response_format=stoker.Client)
