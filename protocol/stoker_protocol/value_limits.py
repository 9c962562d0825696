"""Counts the values in a large frame before it is decoded.

msgspec has no limit of its own, and holds the GIL while it decodes. A frame of millions of empty
arrays would stop every other thread for seconds, and take a gigabyte of memory.
"""

from collections.abc import Iterator

from stoker_protocol.errors import RequestTooLargeError

MAX_VALUES = 2_000_000
MAX_CONTAINERS_AND_KEYS = 500_000
"""These take far longer to decode than the numbers in a list of token ids."""

_JSON_BLOCK = 2**17
# MessagePack's type bytes from 0xC4 up, by the bytes that follow them or that hold their length.
_FIXED_SIZE = dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17)))  # noqa: B905
_LENGTH_SIZE = dict(zip(b"\xc4\xc5\xc6\xc7\xc8\xc9\xd9\xda\xdb", (1, 2, 4) * 3, strict=True))

Counts = Iterator[tuple[int, int]]
"""Further values, and further containers and keys, as a frame is read."""


def refuse_too_many(frame: bytes, *, is_json: bool) -> None:
    if len(frame) <= MAX_CONTAINERS_AND_KEYS:
        return
    values = containers = 0
    for more_values, more_containers in _in_json(frame) if is_json else _in_msgpack(frame):
        values, containers = values + more_values, containers + more_containers
        if values > MAX_VALUES:
            raise too_many(MAX_VALUES, "values")
        if containers > MAX_CONTAINERS_AND_KEYS:
            raise too_many(MAX_CONTAINERS_AND_KEYS, "objects, arrays and keys")


def too_many(limit: int, what: str) -> RequestTooLargeError:
    return RequestTooLargeError(f"The request holds more than {limit} {what}", limit=limit)


def _in_json(frame: bytes) -> Counts:
    in_string, escape = 0, b""
    for start in range(0, len(frame), _JSON_BLOCK):
        block = (escape + frame[start : start + _JSON_BLOCK]).replace(b"\\\\", b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        parts = block.replace(b'\\"', b"").split(b'"')
        syntax = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        yield syntax.count(b","), sum(map(syntax.count, b"[{:"))


def _in_msgpack(frame: bytes) -> Counts:
    """A container's header gives its length, so a huge one is refused without being read."""
    at, left = 0, 1
    while left and at < len(frame):
        kind, at, left = frame[at], at + 1, left - 1
        if 0x80 <= kind < 0xA0 or 0xDC <= kind < 0xE0:
            size = 0 if kind < 0xA0 else 2 + 2 * (kind % 2)
            length = int.from_bytes(frame[at : at + size]) if size else kind % 16
            keys = length if kind < 0x90 or kind >= 0xDE else 0
            at, left = at + size, left + length + keys
            yield length, 1 + keys
        elif 0xA0 <= kind < 0xC0:
            at += kind - 0xA0
        elif size := _LENGTH_SIZE.get(kind, 0):
            is_extension = 0xC7 <= kind <= 0xC9
            at += size + is_extension + int.from_bytes(frame[at : at + size])
        else:
            at += _FIXED_SIZE.get(kind, 0)
