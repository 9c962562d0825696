"""Negative tokens that stand for a tile of an image, so that caches match it by its content.

Each is a piece of a hash. Its two lowest bits say that it is not the tile's first, and that it
takes no position of its own.
"""

import hashlib
import struct

_INSIDE, _IN_PLACE = 1, 2


def image_placeholders(key: bytes, count: int, count_positions: int) -> list[int]:
    words = struct.unpack(f"<{count}I", hashlib.shake_128(key).digest(4 * count))
    return [
        (word >> 3 << 2) - 2**31 + _INSIDE * (at > 0) + _IN_PLACE * (at < count - count_positions)
        for at, word in enumerate(words)
    ]


def count_positions(tokens: list[int]) -> int:
    if min(tokens, default=0) >= 0:
        return len(tokens)
    return sum(token >= 0 or not token & _IN_PLACE for token in tokens)


def prefix_outside_tiles(tokens: list[int], length: int) -> int:
    """The longest prefix, up to `length`, that does not end inside a tile."""
    while length and tokens[length] < 0 and tokens[length] & _INSIDE:
        length -= 1
    return length
