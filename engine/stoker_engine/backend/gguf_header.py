"""Reads a GGUF file's header through ggml, which takes milliseconds and loads no weights."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from stoker_engine.backend.devices import call_ggml
from stoker_protocol.errors import ModelLoadError

_GGUF_TYPE_UINT32, GGUF_TYPE_FLOAT32, _GGUF_TYPE_STRING, _GGUF_TYPE_ARRAY = 4, 6, 8, 9
_GGUF_TYPE_BOOL = 7
_GETTERS = {
    _GGUF_TYPE_BOOL: ("gguf_get_val_bool", ctypes.c_bool),
    _GGUF_TYPE_UINT32: ("gguf_get_val_u32", ctypes.c_uint32),
    _GGUF_TYPE_STRING: ("gguf_get_val_str", c_char_p),
    _GGUF_TYPE_ARRAY: ("gguf_get_arr_n", c_size_t),
}


class _GgufInitParams(ctypes.Structure):
    """The C struct `gguf_init_params`."""

    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", c_void_p))


class Header(NamedTuple):
    """One file's metadata and its list of tensors. Callers share it, and must not change it."""

    values: dict[str, str | int | None]
    """Every key, with its string, unsigned integer, boolean or array's length, and else None."""
    value_types: dict[str, int]
    """The `gguf_type` of each key."""
    tensor_sizes: dict[str, int]
    parameters_by_type: Counter[int]
    """The number of weights of each `ggml_type`."""


def read_header(path: Path) -> Header:
    """A load needs the header several times, so it is kept until the file changes."""
    try:
        stat = path.stat()
    except OSError as error:
        raise ModelLoadError(f"Cannot read the header of {path}: {error.strerror}") from None
    return _read_header(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def read_tensor_sizes(paths: Sequence[Path]) -> dict[str, int]:
    """The bytes of each tensor in these files, by name."""
    return {name: size for path in paths for name, size in read_header(path).tensor_sizes.items()}


def read_string(path: Path, *keys: str) -> str | None:
    """The value of the first of these keys that the file has as a string."""
    values = read_header(path).values
    return next((value for value in map(values.get, keys) if isinstance(value, str)), None)


def read_tokens(path: Path, ids: Iterable[int]) -> list[str]:
    """The texts of these tokens, which must be in the file's vocabulary."""
    with _open_header(path) as header:
        key = call_ggml("gguf_find_key", c_int64, header, b"tokenizer.ggml.tokens")
        read = partial(call_ggml, "gguf_get_arr_str", c_char_p, header, c_int64(key))
        return [read(c_size_t(each)).decode(errors="replace") for each in ids]


@lru_cache(128)
def _read_header(path: Path, _version: object) -> Header:
    header = Header({}, {}, {}, Counter())
    with _open_header(path) as gguf:
        for index in map(c_int64, range(call_ggml("gguf_get_n_kv", c_int64, gguf))):
            key = call_ggml("gguf_get_key", c_char_p, gguf, index).decode(errors="replace")
            header.value_types[key] = kind = call_ggml("gguf_get_kv_type", c_int, gguf, index)
            value = call_ggml(*_GETTERS[kind], gguf, index) if kind in _GETTERS else None
            header.values[key] = value.decode(errors="replace") if type(value) is bytes else value
        for index in map(c_int64, range(call_ggml("gguf_get_n_tensors", c_int64, gguf))):
            name = call_ggml("gguf_get_tensor_name", c_char_p, gguf, index).decode(errors="replace")
            size = call_ggml("gguf_get_tensor_size", c_size_t, gguf, index)
            kind = call_ggml("gguf_get_tensor_type", c_int, gguf, index)
            blocks = size // call_ggml("ggml_type_size", c_size_t, c_int(kind))
            per_block = call_ggml("ggml_blck_size", c_int64, c_int(kind))
            header.tensor_sizes[name] = size
            header.parameters_by_type[kind] += blocks * per_block
    return header


@contextmanager
def _open_header(path: Path) -> Iterator[c_void_p]:
    arguments = (os.fsencode(path), _GgufInitParams(True, None))
    header = c_void_p(call_ggml("gguf_init_from_file", c_void_p, *arguments))
    if not header:
        raise ModelLoadError(f"Cannot read the header of {path}")
    try:
        yield header
    finally:
        call_ggml("gguf_free", None, header)
