"""Reads the few facts that `stoker show` prints from a GGUF file's header.

`gguf.GGUFReader` is too slow for this: it takes 15 s and 500 MB for Qwen2's vocabulary alone.
"""

import math
import mmap
import struct
from typing import Any

import msgspec

# GGUF's value types. The numeric ones map to `struct` codes, and the only other one is the array.
_STRUCT_CODES = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _UINT32, _UINT64 = 8, 4, 10


class GgufSummary(msgspec.Struct, rename="camel"):
    """What a GGUF file says about its model. `parameters` is None for a split model."""

    architecture: str | None
    parameters: int | None
    trained_context: int | None
    license: str | None
    quantization: str | None = None
    """The worker supplies this, since only llama.cpp has the names of the file types."""


def read_summary(path: str) -> GgufSummary | None:
    """Return None for a file that cannot be read. Loading the model reports what is wrong."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(data)
    except (OSError, ValueError, TypeError, OverflowError, RecursionError, struct.error):
        return None


def _parse(data: mmap.mmap) -> GgufSummary:
    def read(value_type: int) -> Any:
        if code := _STRUCT_CODES.get(value_type):
            return struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0]
        if value_type == _STRING:
            return data.read(read(_UINT64)).decode(errors="replace")
        item_type = read(_UINT32)
        return [read(item_type) for _ in range(read(_UINT64))]

    def read_tensor_size() -> int:
        read(_STRING)  # Skip the tensor's name.
        shape: list[int] = [read(_UINT64) for _ in range(read(_UINT32))]
        data.read(12)  # Skip its type and offset.
        return math.prod(shape)

    data.seek(8)  # Skip the magic number and the version.
    tensor_count, field_count = read(_UINT64), read(_UINT64)
    fields = {read(_STRING): read(read(_UINT32)) for _ in range(field_count)}
    parameters = sum(read_tensor_size() for _ in range(tensor_count))
    architecture = fields.get("general.architecture")
    return GgufSummary(
        architecture,
        parameters if fields.get("split.count", 1) <= 1 else None,
        fields.get(f"{architecture}.context_length"),
        fields.get("general.license"),
    )
