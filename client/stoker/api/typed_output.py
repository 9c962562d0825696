"""Structured output with Python types: builds a type's JSON Schema, and decodes answers to it."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec

from stoker.api.dict_keys import constrain_keys, pydantic_generator
from stoker_protocol.completions import ChatCompletion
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

    def read(self, text: str) -> T:
        return msgspec.json.decode(text, type=self._kind, dec_hook=_pydantic_value)

    def _pydantic_schema(self, kind: Any) -> dict[str, Any]:
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind!r} is no Struct, dataclass, Pydantic model or built-in type")
        schema: dict[str, Any] = kind.model_json_schema(schema_generator=pydantic_generator())
        self._definitions |= schema.pop("$defs", {})
        return schema


class ParseRequest(Generic[T]):
    """Builds the request for `parse`, and decodes its answer."""

    def __init__(self, kind: type[T], keywords: Mapping[str, Any]) -> None:
        for name, default in (("n", 1), ("stream", False), ("tools", [])):
            if keywords.get(name) not in (None, default):
                message = f"`parse` returns one object, so `{name}` needs `create`"
                raise InvalidRequestError(message, param=name)
        self._adapter = TypeAdapter(kind, "response_format")
        response_format = {"type": "json_schema", "json_schema": {"schema": self._adapter.schema}}
        self.keywords = {**keywords, "response_format": response_format}

    def read(self, answer: ChatCompletion) -> T:
        content, finish_reason = (
            answer.choices[0].message.content or "",
            answer.choices[0].finish_reason,
        )
        reason = f"it was cut short (finish_reason is {finish_reason!r})"
        if finish_reason == "stop":
            try:
                return self._adapter.read(content)
            except msgspec.DecodeError as cause:
                reason = str(cause)
        message = f"The answer cannot be parsed: {reason}"
        raise InvalidAnswerError(message, content=content, finish_reason=finish_reason)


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
