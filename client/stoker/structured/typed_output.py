"""Structured output with Python types: builds a type's JSON Schema, and decodes answers to it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar, get_origin

import msgspec

from stoker.structured.dict_keys import constrain_keys, pydantic_generator
from stoker.structured.partial_json import PartialJsonParser
from stoker_protocol.completions import ChatCompletion, ChatCompletionChunk, FinishReason
from stoker_protocol.errors import InvalidAnswerError, InvalidRequestError

T = TypeVar("T")


class TypeAdapter(Generic[T]):
    """The JSON Schema and decoder of a Struct, dataclass, Pydantic model or built-in type."""

    def __init__(self, kind: type[T], param: str) -> None:
        self._kind = kind
        self._definitions: dict[str, Any] = {}
        try:
            schema = msgspec.json.schema(kind, schema_hook=self._pydantic_schema)
            constrain_keys(kind, schema)
        except (TypeError, NameError) as cause:
            message = f"`{param}` has a type that JSON cannot hold: {cause}"
            raise InvalidRequestError(message, param=param) from None
        if self._definitions:
            schema["$defs"] = schema.get("$defs", {}) | self._definitions
        self.schema: dict[str, Any] = _adapt_for_generation(schema)

    def read(self, text: str | bytes) -> T:
        return msgspec.json.decode(text, type=self._kind, dec_hook=_pydantic_value)

    def _pydantic_schema(self, kind: Any) -> dict[str, Any]:
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind!r} is no Struct, dataclass, Pydantic model or built-in type")
        schema: dict[str, Any] = kind.model_json_schema(schema_generator=pydantic_generator())
        self._definitions |= schema.pop("$defs", {})
        return schema


@dataclass(frozen=True)
class Partial(Generic[T]):
    """A typed answer, as far as it has been generated."""

    data: Any
    """The JSON so far, as dicts and lists. Later partials share its parts, so do not change it."""
    done: bool
    """Whether this is the whole answer, in which case `value` is the result."""
    _decode: Callable[[], T] = field(repr=False, compare=False)

    @cached_property
    def value(self) -> T | None:
        """`data` as an instance of the type, or None while it is not yet a valid one."""
        try:
            return self._decode()
        except msgspec.DecodeError:
            return None


class AnswerParser(Generic[T]):
    """Decodes an answer to a type, either whole or chunk by chunk."""

    def __init__(self, kind: type[T]) -> None:
        self._adapter = TypeAdapter(kind, "response_format")
        schema = self._adapter.schema
        self.response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        self.start()

    def start(self, text: str = "") -> None:
        """Begin an answer, which continues `text`."""
        self._json, self._data = PartialJsonParser(), None
        self._texts: list[str] = []
        self._add_text(text)

    def read(self, answer: ChatCompletion) -> T:
        choice = answer.choices[0]
        return self._finish(choice.message.content or "", choice.finish_reason)

    def add(self, chunk: ChatCompletionChunk) -> Partial[T] | None:
        """Return the answer so far if the chunk changed it. Raises if it has ended unparsed."""
        if not chunk.choices:
            return None
        [choice] = chunk.choices
        text = choice.delta.content or ""
        if choice.finish_reason == "tool_calls":
            self.start()  # The answer follows the tools' results.
            return None
        if choice.finish_reason:
            value = self._finish(text, choice.finish_reason)
            return Partial(msgspec.json.decode("".join(self._texts)), True, lambda: value)
        self._add_text(text)
        if (data := self._json.value) == self._data:
            return None
        self._data = data
        return Partial(data, False, lambda: self._adapter.read(msgspec.json.encode(data)))

    def _finish(self, last_text: str, finish_reason: FinishReason) -> T:
        self._texts.append(last_text)
        content, reason = (
            "".join(self._texts),
            f"it was cut short (finish_reason is {finish_reason!r})",
        )
        if finish_reason == "stop":
            try:
                return self._adapter.read(content)
            except msgspec.DecodeError as cause:
                reason = str(cause)
        message = f"The answer cannot be parsed: {reason}"
        raise InvalidAnswerError(message, content=content, finish_reason=finish_reason)

    def _add_text(self, text: str) -> None:
        self._texts.append(text)
        with suppress(ValueError):  # `_finish` reports it when the answer ends.
            self._json.feed(text)


def is_type(response_format: object) -> bool:
    """Whether a `response_format` is a class, or a type such as `list[int]`."""
    return isinstance(response_format, type) or get_origin(response_format) is not None


def _pydantic_value(kind: Any, value: object) -> object:
    return kind.model_validate_json(msgspec.json.encode(value))


def _adapt_for_generation(schema: Any) -> Any:
    """Rewrite a schema for constrained decoding.

    Extra keys are forbidden, since the type would ignore them. `oneOf` becomes `anyOf` and
    `uniqueItems` is dropped, since decoding picks a union's member and removes a set's duplicates.
    """
    if isinstance(schema, list):
        return [*map(_adapt_for_generation, schema)]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {"additionalProperties": False} if "properties" in schema else {}
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            kept[key] = {name: _adapt_for_generation(each) for name, each in value.items()}
        elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
            kept["anyOf" if key == "oneOf" else key] = _adapt_for_generation(value)
        elif key != "uniqueItems":
            kept[key] = value
    return kept
