"""Image placeholders: negative tokens that let the caches match an image tile by its content.

Each placeholder is a piece of the tile's hash, with two flags in its lowest bits.
"""

import hashlib
import struct

_NOT_FIRST = 1
_NO_POSITION = 2  # With multimodal RoPE, a tile takes fewer positions than it has tokens.


def image_placeholders(key: bytes, count: int, positions: int) -> list[int]:
    words = struct.unpack(f"<{count}I", hashlib.shake_128(key).digest(4 * count))
    return [
        (word >> 3 << 2)
        - 2**31
        + _NOT_FIRST * (index > 0)
        + _NO_POSITION * (index < count - positions)
        for index, word in enumerate(words)
    ]


def count_positions(tokens: list[int]) -> int:
    if min(tokens, default=0) >= 0:
        return len(tokens)
    return sum(token >= 0 or not token & _NO_POSITION for token in tokens)


def prefix_outside_tiles(tokens: list[int], length: int) -> int:
    """The longest prefix, up to `length`, that does not end inside a tile."""
    while length and tokens[length] < 0 and tokens[length] & _NOT_FIRST:
        length -= 1
    return length
