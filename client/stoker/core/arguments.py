"""Validates an app's arguments, and converts its objects to plain data."""

import math
import os
from collections.abc import Iterable, Mapping
from types import FunctionType, GenericAlias, MethodType
from typing import Any, TypeVar

import msgspec

from stoker.core.images import is_sequence, with_data_urls
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import without_ignored_fields

T = TypeVar("T")

ModelName = str | os.PathLike[str]


def build_request_body(fields: Mapping[str, Any], kind: type[T]) -> T:
    """Merge `extra_body` into the keyword arguments, and validate them as a `kind`."""
    fields = dict(fields)
    extra = fields.pop("extra_body", None) or {}
    if not isinstance(extra, Mapping) or "stream" in extra:
        message = "`extra_body` must be a mapping, without `stream`"
        raise InvalidRequestError(message, param="extra_body")
    fields |= extra
    if "messages" in fields:
        fields["messages"] = to_plain_messages(fields["messages"])
    return validate(without_ignored_fields(to_plain(fields)), kind)


def to_plain_messages(messages: Any) -> Any:
    return to_plain([*map(with_data_urls, messages)] if is_sequence(messages) else messages)


def to_plain(value: object) -> Any:
    """Convert an app's objects, such as an earlier answer's message, to built-in types."""
    try:
        return msgspec.to_builtins(value, builtin_types=(bytes, bytearray), enc_hook=_encode_hook)
    except RecursionError:
        raise InvalidRequestError("The request is nested too deeply, or holds itself") from None
    except TypeError as cause:
        raise InvalidRequestError(str(cause)) from None


def _encode_hook(value: Any) -> object:
    if isinstance(value, type | GenericAlias | FunctionType | MethodType):
        raise TypeError(
            f"A request cannot hold {value.__name__} itself. `parse` takes a class, `act` takes"
            " functions, and a conversation takes both."
        )
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "tolist"):  # Pydantic models and numpy arrays.
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"A request cannot hold a value of the type {type(value).__name__}")


def check_callback(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise InvalidRequestError(f"`{name}` must be a function", param=name)
    return value


def check_seconds(value: object, name: str = "timeout") -> float | None:
    if value is None or (isinstance(value, int | float) and 0 < value <= math.inf):
        return value
    raise InvalidRequestError(f"`{name}` must be seconds above 0, not {value!r}", param=name)
