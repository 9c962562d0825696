"""Makes a preview of a model's file: a sparse file of the same size, which holds only the header.

llama.cpp can open a preview as long as it allocates nothing. A model that is not downloaded yet is
therefore described, planned and refused by the same code that would load it.
"""

import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stoker_protocol.errors import ModelLoadError
from stoker_protocol.results import StoredModel

ReadRange = Callable[[int, int], bytes]
"""Takes an offset and a count, and returns those bytes of a file."""

_FIRST_READ_BYTES, _MAX_READ_BYTES = 2**16, 2**22
_MAX_HEADER_BYTES = 2**27  # The largest vocabularies make a header of about 16 MB.
_GGUF_STRING, _GGUF_ARRAY = 8, 9
_GGUF_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
_FSCTL_SET_SPARSE = 0x900C4


class Preview(NamedTuple):
    """A model, with the files that llama.cpp can inspect: its own if it is stored."""

    model: StoredModel
    path: Path | None = None
    """The first file. This is None if `model.load_error` says that there can be none."""
    projector: Path | None = None


def copy_header(name: str, size: int, read: ReadRange, target: Path) -> None:
    """Write a preview of a GGUF or safetensors file, of which little but the header is read."""
    reader = _HeaderReader(name, size, read)
    if name.endswith(".safetensors"):
        reader.skip(reader.number(_UINT64))
    else:
        _skip_gguf_header(reader)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(reader.data)
    extend_sparsely(target, size)


def extend_sparsely(path: Path, size: int) -> None:
    """Pad a file with zeros that take no disk space."""
    with path.open("rb+") as file:
        if sys.platform == "win32":  # NTFS writes the zeros, unless the file is marked as sparse.
            import ctypes
            import msvcrt

            handle, unused = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
            arguments = (_FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(unused), None)
            if not ctypes.windll.kernel32.DeviceIoControl(handle, *arguments):
                raise ctypes.WinError()
        if size > path.stat().st_size:
            file.seek(size - 1)
            file.write(b"\0")


class _HeaderReader:
    """Moves through the start of a file, and fetches it in blocks that grow."""

    def __init__(self, name: str, size: int, read: ReadRange) -> None:
        self.name, self._size, self._read = name, size, read
        self.data = bytearray()
        self._position = 0

    def number(self, kind: struct.Struct) -> int:
        self.skip(kind.size)
        number: int = kind.unpack_from(self.data, self._position - kind.size)[0]
        return number

    def skip(self, count: int) -> None:
        self._position += count
        if self._position <= (start := len(self.data)):
            return
        if self._position > self._size:
            raise self.damaged("it ends within its header")
        if self._position > _MAX_HEADER_BYTES:
            raise self.damaged(f"its header is larger than {_MAX_HEADER_BYTES // 2**20} MiB")
        ahead = min(max(4 * start, _FIRST_READ_BYTES), _MAX_READ_BYTES)
        self.data += self._read(start, min(self._position + ahead, self._size) - start)

    def damaged(self, reason: str) -> ModelLoadError:
        return ModelLoadError(f"{self.name} is truncated or damaged: {reason}")


def _skip_gguf_header(reader: _HeaderReader) -> None:
    if reader.number(_UINT32).to_bytes(4, "little") != b"GGUF":
        raise ModelLoadError(f"{reader.name} is not a GGUF file")
    if (version := reader.number(_UINT32)) not in (2, 3):
        raise ModelLoadError(f"{reader.name} has GGUF version {version}, which is not supported")
    tensor_count, key_count = reader.number(_UINT64), reader.number(_UINT64)
    for _ in range(key_count):
        _skip_gguf_values(reader, _GGUF_STRING)
        _skip_gguf_values(reader, reader.number(_UINT32))
    for _ in range(tensor_count):  # Each has a name, its dimensions, a type and an offset.
        _skip_gguf_values(reader, _GGUF_STRING)
        reader.skip(reader.number(_UINT32) * _UINT64.size + _UINT32.size + _UINT64.size)


def _skip_gguf_values(reader: _HeaderReader, kind: int, count: int | None = None) -> None:
    """Skip one value, or with `count` an array's items. llama.cpp reads no nested arrays."""
    items = 1 if count is None else count
    if kind in _GGUF_VALUE_SIZES:
        reader.skip(items * _GGUF_VALUE_SIZES[kind])
    elif kind == _GGUF_STRING:
        for _ in range(items):
            reader.skip(reader.number(_UINT64))
    elif kind == _GGUF_ARRAY and count is None:
        _skip_gguf_values(reader, reader.number(_UINT32), reader.number(_UINT64))
    else:
        raise reader.damaged(f"its header has a value of the type {kind}")
