"""The forms in real agents' tool schemas neither fail a request nor stop an answer halfway."""

import json
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from stoker_engine.grammar.loosening import schema_candidates
from stoker_engine.grammar.tool_calls import calls_source
from stoker_engine.parsing.syntax import HERMES
from stoker_engine.parsing.tool_parser import ToolSet
from stoker_protocol.formats import Function
from tests import llama_cpp_source, model_families
from tests.engine.parsing.test_tools import CODE, ask, tagged
from tests.kit import script
from tests.tiny_models import END

SAFE = 2**53 - 1
TEXT = {"type": "string"}
# Each form is paired with a value that it allows.
FORMS = [
    # Claude Code and opencode, from zod 4.
    (TEXT | {"maxLength": 524288}, "a b"),
    (TEXT | {"maxLength": SAFE}, "a b"),
    ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, -SAFE),
    ({"type": "integer", "exclusiveMinimum": 0, "maximum": SAFE}, 7),
    ({"type": "object", "propertyNames": TEXT | {"maxLength": 64}}, {"k": 1}),
    (TEXT | {"format": "starts_with", "pattern": "^a.*"}, "ab"),
    (TEXT | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, "a@b.c"),
    ({"oneOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]}, {"a": "x"}),
    # MCP servers, from zod 3 and OpenAPI.
    (TEXT | {"pattern": r"^[^\0]*$"}, "a"),
    ({"type": "array", "items": [TEXT, {"type": "number"}]}, ["a", 1]),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 2),
    ({"$ref": "#/components/schemas/Page"}, 3),
    (TEXT | {"format": "json", "required": True}, "a"),
    # Gemini's dialect, and schemas written by hand.
    ({"type": "STRING", "maxLength": "10"}, "7"),
    ({"type": "int"}, 7),
    (TEXT | {"enum": []}, "a"),
]


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    children: "list[Branch]" = []


class Tree(pydantic.BaseModel):
    root: Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]
    tags: set[int] = set()
    pattern: pydantic.UUID1 | None = None


def functions(**schemas):
    return [
        {"type": "function", "function": {"name": name, "parameters": parameters}}
        for name, parameters in schemas.items()
    ]


@pytest.fixture(params=["Hermes", "Qwen XML"])
def call(request, spawn, faults, tmp_path):
    """Has a model try to call `f` with some values, and returns the arguments that it wrote."""
    faults()
    client = spawn(model_families.write(tmp_path, request.param)[0])

    def arguments(tools, values):
        written = f"<tool_call>{json.dumps({'name': 'f', 'arguments': values})}</tool_call>"
        if request.param != "Hermes":
            written = tagged(
                **{k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
            )
        answer = ask(client, script(written, END), tools=tools, parallel_tool_calls=False)
        return json.loads(answer.choices[0].message.tool_calls[0].function.arguments)

    return arguments


def test_each_form_is_taken_and_loosens_no_other_argument_or_tool(call):
    properties = {f"k{at}": form for at, (form, _) in enumerate(FORMS)}
    values = {f"k{at}": value for at, (_, value) in enumerate(FORMS)}
    tools = functions(
        f={"type": ["object", "null"], "properties": properties | {"code": CODE}},
        tree=Tree.model_json_schema(),
        keys={"type": "OBJECT", "properties": {"a<b>": TEXT, "": TEXT}, "required": ["a<b>"]},
    )
    assert call(tools, values | {"code": "xy"}) == values | {"code": "ab"}


def write_through_grammar(syntax, function, text):
    """Return the matcher after a text, with a mask computed for each byte as in an answer."""
    schemas = next(schema_candidates([function], {"f": "f"}, None, tagged=bool(syntax.tags)))
    source = calls_source(
        ToolSet(syntax, schemas, parallel=False), {"f": "f"}, escapes_unicode=False
    )
    matcher = LLMatcher(LLTokenizer("byte"), source.text.decode(), log_level=0)
    for byte in text.encode():
        matcher.compute_bitmask()
        assert matcher.consume_token(byte), matcher.get_error()[:80]
    return matcher


def test_a_string_between_tags_can_end_far_below_its_max_length():
    syntax = model_families.capabilities_of(llama_cpp_source.template("Qwen3-Coder")).calls
    function = Function("f", None, {"properties": {"a": TEXT | {"maxLength": 524288}}}, strict=True)
    assert write_through_grammar(syntax, function, tagged(a="Short")).is_accepting()


def test_a_long_file_can_be_written_under_a_longer_max_length():
    function = Function("f", None, {"properties": {"a": TEXT | {"maxLength": 524288}}})
    call = json.dumps({"name": "f", "arguments": {"a": "x = 1\n" * 15_000}})
    assert write_through_grammar(HERMES, function, f"<tool_call>{call}</tool_call>").is_accepting()
