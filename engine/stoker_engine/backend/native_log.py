"""Forwards llama.cpp's log to the worker's log, and captures the lines of a single call.

The log is the only place where the C API says why a load failed, or which buffers it allocated on
which device.
"""

import ctypes
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llama_cpp import llama_cpp as native

from stoker_engine.backend.devices import cpu_features
from stoker_engine.backend.lazy_memory import install_lazy_buffers
from stoker_engine.runtime.logs import TRACE, log

_GGML_WARNING, _GGML_ERROR = 3, 4
# The levels are lowered: llama.cpp's warnings are mostly routine, and its errors are also raised.
_LEVELS = {_GGML_WARNING: logging.DEBUG, _GGML_ERROR: logging.INFO}
_thread_state = threading.local()


@dataclass
class CapturedLog:
    """The lines that llama.cpp logged on one thread during a `capture_log` block."""

    muted: Callable[[], bool]
    text: str = ""
    errors: list[str] = field(default_factory=list)

    @property
    def reason(self) -> str:
        """The first error, which is the root cause. Later errors come from its callers."""
        return self.errors[0].split(": ", 1)[-1] if self.errors else "llama.cpp gave no reason"

    @property
    def details(self) -> dict[str, bool]:
        """The details for the error that reports this failure."""
        failed = any(re.search("(failed|unable) to allocate", each) for each in self.errors)
        return {"out_of_memory": True} if failed else {}


@contextmanager
def capture_log(muted: Callable[[], bool] = lambda: False) -> Iterator[CapturedLog]:
    """Capture this thread's llama.cpp log. While `muted` returns true, it is not forwarded."""
    _thread_state.captured = captured = CapturedLog(muted)
    try:
        yield captured
    finally:
        _thread_state.captured = None


def _on_log_line(level: int, raw: bytes, _: object) -> None:
    text = raw.decode(errors="replace")
    if captured := getattr(_thread_state, "captured", None):
        captured.text += text
        if level == _GGML_ERROR:
            captured.errors.append(text.strip())
    if text.strip(".\n") and not (captured and captured.muted()):
        log.log(_LEVELS.get(level, TRACE), "llama.cpp: %s", text.rstrip())


log_callback = native.llama_log_callback(_on_log_line)


def start_backend() -> None:
    """Initialise llama.cpp. Call this before any other part of the backend."""
    native.llama_log_set(log_callback, ctypes.c_void_p())
    native.llama_backend_init()
    install_lazy_buffers()
    cpu_features()
