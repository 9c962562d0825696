"""What a GGUF file says of its model. gguf's own reader takes many seconds over a vocabulary."""

import math
import mmap
import struct
from typing import Any

import msgspec

_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _UINT32, _UINT64 = 8, 4, 10


class Header(msgspec.Struct, rename="camel"):
    architecture: str | None
    parameters: int | None
    trained_context: int | None
    quantization: str | None
    license: str | None


def read_header(path: str) -> Header | None:
    """None if it cannot be read. What is wrong with the file, a load will say."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(data)
    except (OSError, ValueError, TypeError, OverflowError, RecursionError, struct.error):
        return None


def _parse(data: mmap.mmap) -> Header:
    from gguf import LlamaFileType

    def read(kind: int) -> Any:
        if code := _NUMBERS.get(kind):
            return struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0]
        if kind == _STRING:
            return data.read(read(_UINT64)).decode(errors="replace")
        each = read(_UINT32)
        return [read(each) for _ in range(read(_UINT64))]

    def tensor_size() -> int:
        read(_STRING)
        shape: list[int] = [read(_UINT64) for _ in range(read(_UINT32))]
        data.read(12)  # Its type and offset.
        return math.prod(shape)

    data.seek(8)  # The magic and the version.
    tensors, count = read(_UINT64), read(_UINT64)
    fields = {read(_STRING): read(read(_UINT32)) for _ in range(count)}
    parameters = sum(tensor_size() for _ in range(tensors))
    architecture = fields.get("general.architecture")
    quantizations = {each.value: each.name.partition("_")[2] for each in LlamaFileType}
    return Header(
        architecture,
        parameters if fields.get("split.count", 1) <= 1 else None,
        fields.get(f"{architecture}.context_length"),
        quantizations.get(fields.get("general.file_type", -1)),
        fields.get("general.license"),
    )
