"""The request fields for structured output: `response_format`, `tools` and `tool_choice`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Schema = dict[str, Any]
GRAMMAR_KEYWORD = "x-grammar"
"""Stoker's keyword in the schema of a string argument. Its value is a `StringGrammar`."""
FunctionName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]


class _StrictStruct(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A struct that rejects unknown fields."""


class JsonObjectFormat(_StrictStruct, tag="json_object"):
    """Constrains the answer to a JSON object."""

    schema: Schema | str | None = None
    """An optional schema, which WebLLM's and llama.cpp's clients send in this field."""


class NamedSchema(_StrictStruct):
    """A JSON Schema, with OpenAI's descriptive fields."""

    schema: Schema
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """Ignored, because the schema is always enforced."""


class JsonSchemaFormat(_StrictStruct, tag="json_schema"):
    """Constrains the answer to JSON that matches a schema."""

    json_schema: NamedSchema


class RegexFormat(_StrictStruct, tag="regex"):
    """Constrains the answer to match a regular expression."""

    regex: str


class ChoiceFormat(_StrictStruct, tag="choice"):
    """Constrains the answer to one of a list of strings."""

    choices: Annotated[list[str], Meta(min_length=1)]


class GrammarFormat(_StrictStruct, tag="grammar"):
    """Constrains the answer to a Lark or GBNF grammar."""

    grammar: str
    syntax: Literal["lark", "gbnf"] | None = None


ResponseFormat = JsonObjectFormat | JsonSchemaFormat | RegexFormat | ChoiceFormat | GrammarFormat


class StringGrammar(_StrictStruct):
    """A grammar that a string argument must match, as OpenAI's custom tools define one."""

    syntax: Literal["lark", "regex"]
    definition: str


class Function(_StrictStruct):
    """The definition of a function that the model may call."""

    name: FunctionName
    description: str | None = None
    parameters: Schema | Annotated[list[None], Meta(max_length=0)] | None = None
    """A JSON Schema. An empty list is allowed, as PHP and Lua encode an empty map that way."""
    strict: bool | None = None
    """Whether to reject a schema that cannot be fully enforced, instead of relaxing it."""


class Tool(_StrictStruct):
    """One entry of a request's `tools`."""

    type: Literal["function"]
    function: Function


class ChosenFunction(_StrictStruct):
    """The function that a `tool_choice` names."""

    name: str


class NamedToolChoice(_StrictStruct):
    """A `tool_choice` that forces a call to one function."""

    type: Literal["function"]
    function: ChosenFunction


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice
