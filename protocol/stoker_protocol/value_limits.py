"""Counts the values in a large frame before it is decoded.

msgspec has no limit of its own, and holds the GIL while it decodes. A frame of millions of empty
arrays would stop every other thread for seconds, and take a gigabyte of memory.
"""

from collections.abc import Iterator

from stoker_protocol.errors import RequestTooLargeError

MAX_VALUES = 2_000_000
MAX_CONTAINERS_AND_KEYS = 500_000
"""A lower limit, as these take far longer to decode than the numbers in a list of token ids."""

_JSON_BLOCK_BYTES = 2**17
# For MessagePack's type bytes from 0xC4 up: the size of the payload, or of its length field.
_FIXED_SIZE = dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17)))  # noqa: B905
_LENGTH_SIZE = dict(zip(b"\xc4\xc5\xc6\xc7\xc8\xc9\xd9\xda\xdb", (1, 2, 4) * 3, strict=True))

Counts = Iterator[tuple[int, int]]
"""For each part of a frame: its number of values, and its number of containers and keys."""


def refuse_too_many(
    frame: bytes, *, is_json: bool, max_containers: int = MAX_CONTAINERS_AND_KEYS
) -> None:
    """Raise if a frame has too many values, or more than `max_containers` containers and keys."""
    if len(frame) <= max_containers:  # Each one takes at least a byte.
        return
    values = containers = 0
    for more_values, more_containers in _count_json(frame) if is_json else _count_msgpack(frame):
        values, containers = values + more_values, containers + more_containers
        if values > MAX_VALUES:
            raise too_many(MAX_VALUES, "values")
        if containers > max_containers:
            raise too_many(max_containers, "objects, arrays and keys")


def too_many(limit: int, what: str) -> RequestTooLargeError:
    return RequestTooLargeError(f"The request holds more than {limit} {what}", limit=limit)


def _count_json(frame: bytes) -> Counts:
    in_string, escape = 0, b""
    for start in range(0, len(frame), _JSON_BLOCK_BYTES):
        block = (escape + frame[start : start + _JSON_BLOCK_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        parts = block.replace(b'\\"', b"").split(b'"')
        syntax = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        yield syntax.count(b","), sum(map(syntax.count, b"[{:"))


def _count_msgpack(frame: bytes) -> Counts:
    """A container's header gives its length, so a huge one is refused without being read."""
    offset, remaining = 0, 1
    while remaining and offset < len(frame):
        kind, offset, remaining = frame[offset], offset + 1, remaining - 1
        if 0x80 <= kind < 0xA0 or 0xDC <= kind < 0xE0:
            size = 0 if kind < 0xA0 else 2 + 2 * (kind % 2)
            length = int.from_bytes(frame[offset : offset + size]) if size else kind % 16
            keys = length if kind < 0x90 or kind >= 0xDE else 0
            offset, remaining = offset + size, remaining + length + keys
            yield length, 1 + keys
        elif 0xA0 <= kind < 0xC0:
            offset += kind - 0xA0
        elif size := _LENGTH_SIZE.get(kind, 0):
            is_extension = 0xC7 <= kind <= 0xC9
            offset += size + is_extension + int.from_bytes(frame[offset : offset + size])
        else:
            offset += _FIXED_SIZE.get(kind, 0)
