"""Asks which tensors a model's files hold. The binding does not wrap ggml's GGUF reader."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from stoker_engine.backend.devices import call_ggml
from stoker_protocol.errors import ModelLoadError


class _InitParams(ctypes.Structure):
    """The C struct `gguf_init_params`."""

    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def find_tensors(paths: Sequence[Path], names: Sequence[str]) -> set[str]:
    """Those of `names` that are in any of the files. Only the headers are read."""
    found = set()
    for path in paths:
        arguments = (os.fsencode(path), _InitParams(True, None))
        header = ctypes.c_void_p(call_ggml("gguf_init_from_file", ctypes.c_void_p, *arguments))
        if not header:
            raise ModelLoadError(f"Cannot read the header of {path}")
        for name in names:
            if call_ggml("gguf_find_tensor", ctypes.c_int64, header, name.encode()) >= 0:
                found.add(name)
        call_ggml("gguf_free", None, header)
    return found
