"""The shapes that an answer can be held to: a `response_format`, or calls to `tools`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Schema = dict[str, Any]
FunctionName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]


class _Strict(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class JsonObjectFormat(_Strict, tag="json_object"):
    schema: Schema | str | None = None
    """Where WebLLM's and llama.cpp's clients put theirs."""


class NamedSchema(_Strict):
    schema: Schema
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """Every schema is enforced, whatever this says."""


class JsonSchemaFormat(_Strict, tag="json_schema"):
    json_schema: NamedSchema


class RegexFormat(_Strict, tag="regex"):
    regex: str


class ChoiceFormat(_Strict, tag="choice"):
    choices: Annotated[list[str], Meta(min_length=1)]


class GrammarFormat(_Strict, tag="grammar"):
    grammar: str
    syntax: Literal["lark", "gbnf"] | None = None


ResponseFormat = JsonObjectFormat | JsonSchemaFormat | RegexFormat | ChoiceFormat | GrammarFormat


class Function(_Strict):
    name: FunctionName
    description: str | None = None
    parameters: Schema | Annotated[list[None], Meta(max_length=0)] | None = None
    """PHP and Lua encode an empty map as an empty list."""
    strict: bool | None = None
    """Refuse a schema that cannot be enforced in full, where it would otherwise be loosened."""


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChosenFunction(_Strict):
    name: str


class NamedToolChoice(_Strict):
    type: Literal["function"]
    function: ChosenFunction


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice
