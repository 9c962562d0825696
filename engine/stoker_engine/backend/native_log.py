"""Routes llama.cpp's log into ours, and lets a caller read what one of its own calls logged.

The C API has no other way to say why a load failed, or which buffers it made on which device.
"""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llama_cpp import llama_cpp as native

from stoker_engine.runtime.logs import TRACE, log

_GGML_ERROR = 4
# llama.cpp warns of much that is routine, and its errors reach the caller as typed ones.
_LEVELS = {3: logging.DEBUG, _GGML_ERROR: logging.INFO}
_listening = threading.local()


@dataclass
class CapturedLog:
    muted: Callable[[], bool]
    text: str = ""
    errors: list[str] = field(default_factory=list)

    @property
    def reason(self) -> str:
        """The first error is the cause. The later ones only say that their caller failed too."""
        return self.errors[0].split(": ", 1)[-1] if self.errors else "llama.cpp gave no reason"


@contextmanager
def capture_log(muted: Callable[[], bool] = lambda: False) -> Iterator[CapturedLog]:
    """Capture this thread's lines. While `muted` returns true, they stay out of the log."""
    _listening.captured = heard = CapturedLog(muted)
    try:
        yield heard
    finally:
        _listening.captured = None


def _receive(level: int, raw: bytes, _: object) -> None:
    text = raw.decode(errors="replace")
    if heard := getattr(_listening, "captured", None):
        heard.text += text
        if level == _GGML_ERROR:
            heard.errors.append(text.strip())
    if text.strip(".\n") and not (heard and heard.muted()):
        log.log(_LEVELS.get(level, TRACE), "llama.cpp: %s", text.rstrip())


log_callback = native.llama_log_callback(_receive)


def start_backend() -> None:
    native.llama_log_set(log_callback, ctypes.c_void_p())
    native.llama_backend_init()
