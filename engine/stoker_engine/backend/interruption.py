"""The llama.cpp callbacks that abort or pause a running computation on the CPU."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from llama_cpp import llama_cpp as native

_LIBC = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
_OPERATIONS_PER_PAUSE = 4


class AbortSignal:
    """A flag that any thread can set, and that llama.cpp checks after each graph operation.

    Each step has its own signal, so a thread that sets it too late cannot abort a later step.
    """

    def __init__(self, on_operation: Callable[[], object] | None = None) -> None:
        self._flag = ctypes.create_string_buffer(2)
        self._on_operation = on_operation
        self.data = ctypes.c_void_p(ctypes.addressof(self._flag))
        # A step has about a thousand operations, and a Python callback waits for the GIL at each.
        # `strlen` is a C function that returns nonzero exactly when the flag is set.
        self.callback = (
            native.ggml_abort_callback(self._check)
            if on_operation
            else ctypes.cast(_LIBC.strlen, native.ggml_abort_callback)
        )

    def set(self) -> None:
        self._flag[0] = b"!"

    def is_set(self) -> bool:
        return bool(self._flag.value)

    def _check(self, _: object) -> bool:
        if self._on_operation:
            self._on_operation()
        return self.is_set()


class EvalCallback:
    """Calls a function every few graph operations, so that a long computation can pause or stop."""

    def __init__(self) -> None:
        self.callback = native.ggml_backend_sched_eval_callback(self._on_operation)
        self._operations = count(1)
        self._pause: Callable[[], object] = lambda: None
        self._raised: Exception | None = None

    @contextmanager
    def pausing_with(self, pause: Callable[[], object]) -> Iterator[None]:
        """Call `pause` during this block. If it raises, computing stops and the block raises."""
        self._pause, self._raised = pause, None
        try:
            yield
        finally:
            self._pause = lambda: None
        if self._raised:
            raise self._raised

    def _on_operation(self, _tensor: ctypes.c_void_p, ask: bool, _: ctypes.c_void_p) -> bool:
        if ask:  # llama.cpp asks, before computing, whether to call back after this operation.
            return next(self._operations) % _OPERATIONS_PER_PAUSE == 0
        try:
            self._pause()
        except Exception as cause:
            self._raised = cause
        return self._raised is None
