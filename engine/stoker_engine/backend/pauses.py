"""Breaks a long computation into short ones, with a chance between them to wait or to give up."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from llama_cpp import llama_cpp as native

_OPERATIONS = 4


class Pauses:
    def __init__(self) -> None:
        self.callback = native.ggml_backend_sched_eval_callback(self._on_operation)
        self._operations = count(1)
        self._pause: Callable[[], object] = lambda: None
        self._raised: Exception | None = None

    @contextmanager
    def calling(self, pause: Callable[[], object]) -> Iterator[None]:
        """What `pause` raises ends the computation, and is raised again here."""
        self._pause, self._raised = pause, None
        try:
            yield
        finally:
            self._pause = lambda: None
        if self._raised:
            raise self._raised

    def _on_operation(self, _tensor: ctypes.c_void_p, planning: bool, _: ctypes.c_void_p) -> bool:
        if planning:
            return next(self._operations) % _OPERATIONS == 0
        try:
            self._pause()
        except Exception as cause:
            self._raised = cause
        return self._raised is None
