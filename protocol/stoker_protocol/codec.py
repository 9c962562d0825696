"""Turns frames into typed messages and back, in MessagePack or JSON."""

import codecs
import re
from enum import Enum
from functools import cache
from typing import Any, TypeVar, get_args

import msgspec

from stoker_protocol.errors import InvalidRequestError, RequestTooLargeError, StokerError
from stoker_protocol.messages import Request, Throw, WorkerRequest, WorkerResponse
from stoker_protocol.options import (
    OPTION_SYNONYMS,
    ChatOptions,
    KvCacheType,
    LogLevel,
    ModelType,
    Priority,
    Sampling,
)
from stoker_protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    Role,
    without_ignored_fields,
)
from stoker_protocol.results import ErrorInfo
from stoker_protocol.settings import Limits
from stoker_protocol.value_limits import MAX_VALUES, refuse_too_many, too_many

T = TypeVar("T")

_KINDS: dict[str, type[WorkerRequest]] = {
    kind.__struct_config__.tag: kind for kind in get_args(WorkerRequest)
}
_ENUMS = {
    "kv_cache_type": KvCacheType,
    "log_level": LogLevel,
    "priority": Priority,
    "role": Role,
    "model_type": ModelType,
}
_MSGPACK_MAP = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_UUID = re.compile(rb'"uuid"\s*:\s*("[^"\\]{1,256}")|\xa4uuid([\xa1-\xbf\xd9])')
# A JSON escape: a backslash, a whole surrogate pair, or (the group) half of a pair.
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


class Encoding(Enum):
    """A frame's encoding, which its first byte identifies."""

    MSGPACK = "msgpack"
    JSON = "json"

    @classmethod
    def of(cls, frame: bytes) -> "Encoding":
        return cls.MSGPACK if frame and frame[0] in _MSGPACK_MAP else cls.JSON

    def encode(self, message: object) -> bytes:
        if self is Encoding.JSON:
            return msgspec.json.encode(message)
        return msgspec.msgpack.encode(message)

    def decode(self, frame: bytes) -> Any:
        refuse_too_many(frame, is_json=self is Encoding.JSON)
        if self is Encoding.MSGPACK:
            return msgspec.msgpack.decode(frame)
        try:
            return msgspec.json.decode(frame)
        except msgspec.DecodeError:
            # JavaScript can leave half of a surrogate pair when it slices a string. That is valid
            # JSON but not a valid character, so replace it with U+FFFD.
            repaired = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], frame)
            return msgspec.json.decode(repaired)


class Header(msgspec.Struct, rename="camel"):
    """The fields that identify a request. Decoding only these is much faster than decoding all."""

    uuid: str = ""
    client_id: str | None = None


class BadFrameError(Exception):
    """A frame is not a valid request. `reply` is the encoded error to send back."""

    def __init__(self, encoding: Encoding, uuid: object, error: StokerError) -> None:
        super().__init__(error.message)
        self.reply = encoding.encode(throw(uuid if isinstance(uuid, str) else "", error))


def throw(uuid: str, error: StokerError) -> Throw:
    # The message may hold a file name that is not UTF-8, which would make encoding fail.
    message = error.message.encode(errors="replace").decode()
    return Throw(uuid, ErrorInfo(type(error).__name__, message, error.details))


def read_header(frame: bytes, limits: Limits) -> Header:
    """Decode a frame's header, or return an empty one and let `decode_request` report why."""
    encoding = _checked_encoding(frame, limits)
    decode = msgspec.json.decode if encoding is Encoding.JSON else msgspec.msgpack.decode
    try:
        return decode(frame, type=Header)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return Header()


def decode_request(frame: bytes, limits: Limits) -> WorkerRequest:
    encoding = _checked_encoding(frame, limits)
    try:
        envelope = encoding.decode(frame)
    except RequestTooLargeError as error:
        uuid = read_header(frame, limits).uuid or _find_uuid(frame, encoding)
        raise BadFrameError(encoding, uuid, error) from None
    except RecursionError:
        too_deep = _too_deep(limits.max_nesting)
        raise BadFrameError(encoding, _find_uuid(frame, encoding), too_deep) from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as cause:
        reason = f"The frame is neither a MessagePack map nor a JSON object: {cause}"
        raise BadFrameError(Encoding.JSON, "", InvalidRequestError(reason)) from None
    if not isinstance(envelope, dict):
        raise BadFrameError(encoding, "", InvalidRequestError("The frame is not a JSON object"))
    try:
        check_shape(envelope, limits.max_nesting)
        return _to_request(envelope)
    except StokerError as error:
        raise BadFrameError(encoding, envelope.get("uuid"), error) from None


def decode_json(data: bytes, limits: Limits) -> dict[str, Any]:
    """Decode a body received over HTTP to plain data, which must be an object within the limits."""
    try:
        body = Encoding.JSON.decode(data.removeprefix(codecs.BOM_UTF8))
    except RequestTooLargeError:
        raise
    except RecursionError:
        raise _too_deep(limits.max_nesting) from None
    except (msgspec.DecodeError, ValueError) as cause:
        raise InvalidRequestError(f"The body is not JSON: {cause}") from None
    if not isinstance(body, dict):
        raise InvalidRequestError("The body is not a JSON object")
    check_shape(body, limits.max_nesting)
    return body


def encode_request(request: Request) -> bytes:
    try:
        return Encoding.MSGPACK.encode(request)
    except (UnicodeEncodeError, OverflowError) as cause:
        raise InvalidRequestError(f"The request cannot be encoded: {cause}") from None


def decode_response(frame: bytes) -> WorkerResponse:
    response: WorkerResponse = _response_decoder(Encoding.of(frame)).decode(frame)
    return response


def validate(value: object, kind: type[T]) -> T:
    """Check plain data against a type. The error's `param` is the path to the value at fault."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as cause:
        text = str(cause)
        path = re.search(r"`\$\.?([^`]*)`$", text)
        field = re.search(r"(unknown|required) field `([^`]*)`", text)
        param = ".".join(filter(None, [path and path[1], field and field[2]]))
        text = text.replace("Object contains unknown field", "Stoker does not support the field")
        if text.startswith("Invalid enum") and (enum := _ENUMS.get(param.rpartition(".")[2])):
            text += f". Choose from {', '.join(get_args(enum))}"
        if field and field[1] == "unknown":
            is_body = kind in (ChatCompletionRequest, CompletionRequest)
            text += _option_advice(field[2], in_request=is_body and not path)
        raise InvalidRequestError(text, param=param or None) from None


def _option_advice(unknown: str, *, in_request: bool) -> str:
    option = OPTION_SYNONYMS.get(unknown, unknown)
    is_load_option = option in {*ChatOptions.__struct_fields__} - {*Sampling.__struct_fields__}
    if in_request and is_load_option:
        return f". Pass `{option}` when the model is loaded, to `reload`."
    return f". Did you mean `{option}`?" if option != unknown else ""


def check_shape(value: object, max_nesting: int) -> None:
    """Reject plain data that is nested too deeply or has too many values."""
    level, values = [value], 0
    for _ in range(max_nesting + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        values += sum(map(len, containers))
        if values > MAX_VALUES:
            raise too_many(MAX_VALUES, "values")
        level = [
            child
            for each in containers
            for child in (each.values() if isinstance(each, dict) else each)
        ]
    raise _too_deep(max_nesting)


def too_large(size: int, limit: int) -> RequestTooLargeError:
    message = f"The request is {size} bytes, and the limit is {limit} (max_frame_bytes)"
    return RequestTooLargeError(message, size=size, limit=limit)


def _checked_encoding(frame: bytes, limits: Limits) -> Encoding:
    encoding = Encoding.of(frame)
    if len(frame) > limits.max_frame_bytes:
        error = too_large(len(frame), limits.max_frame_bytes)
        raise BadFrameError(encoding, _find_uuid(frame, encoding), error)
    return encoding


def _too_deep(limit: int) -> InvalidRequestError:
    message = f"The request is nested more than {limit} levels deep (max_nesting)"
    return InvalidRequestError(message, limit=limit)


def _to_request(envelope: dict[Any, Any]) -> WorkerRequest:
    kind = envelope.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        message = f"Unknown request kind {kind!r:.80}. The kinds are: {', '.join(_KINDS)}"
        raise InvalidRequestError(message, param="kind")
    content = envelope.get("content")
    if isinstance(content, dict) and "request" in content:
        content["request"] = without_ignored_fields(content["request"])
    return validate(envelope, _KINDS[kind])


def _find_uuid(frame: bytes, encoding: Encoding) -> object:
    """Look for the uuid in a frame that is unsafe to decode, so its sender can match the error."""
    found = _UUID.search(frame)
    if found is None:
        return ""
    start, end = found.span(1) if found[1] else found.span(2)
    if found[2] == b"\xd9":
        end += 1 + int.from_bytes(frame[end : end + 1])
    elif found[2]:
        end += found[2][0] - 0xA0
    try:
        return encoding.decode(frame[start:end])
    except (msgspec.DecodeError, ValueError):
        return ""


@cache
def _response_decoder(encoding: Encoding) -> Any:
    if encoding is Encoding.JSON:
        return msgspec.json.Decoder(WorkerResponse)
    return msgspec.msgpack.Decoder(WorkerResponse)
