"""Reads a GGUF file's header through ggml, which takes milliseconds and loads no weights."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from stoker_engine.backend.devices import call_ggml
from stoker_protocol.errors import ModelLoadError

_GGUF_TYPE_UINT32, GGUF_TYPE_FLOAT32, _GGUF_TYPE_STRING, _GGUF_TYPE_ARRAY = 4, 6, 8, 9
_GETTERS = {
    _GGUF_TYPE_UINT32: ("gguf_get_val_u32", ctypes.c_uint32),
    _GGUF_TYPE_STRING: ("gguf_get_val_str", ctypes.c_char_p),
    _GGUF_TYPE_ARRAY: ("gguf_get_arr_n", ctypes.c_size_t),
}


class _GgufInitParams(ctypes.Structure):
    """The C struct `gguf_init_params`."""

    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def read_tensor_sizes(paths: Sequence[Path]) -> dict[str, int]:
    """The bytes of each tensor in these files, by name."""
    sizes = {}
    for path in paths:
        with _open_header(path) as header:
            count = call_ggml("gguf_get_n_tensors", ctypes.c_int64, header)
            for index in map(ctypes.c_int64, range(count)):
                name = call_ggml("gguf_get_tensor_name", ctypes.c_char_p, header, index)
                size = call_ggml("gguf_get_tensor_size", ctypes.c_size_t, header, index)
                sizes[name.decode(errors="replace")] = size
    return sizes


def read_values(path: Path) -> dict[str, str | int | None]:
    """Every key, with its string, its unsigned integer or its array's length, and else None."""
    values: dict[str, str | int | None] = {}
    with _open_header(path) as header:
        count = call_ggml("gguf_get_n_kv", ctypes.c_int64, header)
        for index in map(ctypes.c_int64, range(count)):
            key = call_ggml("gguf_get_key", ctypes.c_char_p, header, index).decode(errors="replace")
            getter = _GETTERS.get(call_ggml("gguf_get_kv_type", ctypes.c_int, header, index))
            value = call_ggml(*getter, header, index) if getter else None
            values[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return values


def read_string(path: Path, *keys: str) -> str | None:
    """The value of the first of these keys that the file has as a string."""
    values = read_values(path)
    return next((value for value in map(values.get, keys) if isinstance(value, str)), None)


def read_tokens(path: Path, ids: Iterable[int]) -> list[str]:
    """The texts of these tokens, which must be in the file's vocabulary."""
    with _open_header(path) as header:
        key = call_ggml("gguf_find_key", ctypes.c_int64, header, b"tokenizer.ggml.tokens")
        read = partial(call_ggml, "gguf_get_arr_str", ctypes.c_char_p, header, ctypes.c_int64(key))
        return [read(ctypes.c_size_t(each)).decode(errors="replace") for each in ids]


def read_type(path: Path, key: str) -> int | None:
    """The `gguf_type` of a key's value, or None if the file lacks the key."""
    with _open_header(path) as header:
        index = ctypes.c_int64(call_ggml("gguf_find_key", ctypes.c_int64, header, key.encode()))
        return (
            None if index.value < 0 else call_ggml("gguf_get_kv_type", ctypes.c_int, header, index)
        )


@contextmanager
def _open_header(path: Path) -> Iterator[ctypes.c_void_p]:
    arguments = (os.fsencode(path), _GgufInitParams(True, None))
    header = ctypes.c_void_p(call_ggml("gguf_init_from_file", ctypes.c_void_p, *arguments))
    if not header:
        raise ModelLoadError(f"Cannot read the header of {path}")
    try:
        yield header
    finally:
        call_ggml("gguf_free", None, header)
