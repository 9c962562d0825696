"""Lets the threads that run llama.cpp take turns on the cores.

Each uses all of them and spins between operations, so two at once are far slower than in turn.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

_TURN_SECONDS = 0.08


class ComputeLock:
    def __init__(self, on_wait: Callable[[], object] = lambda: None) -> None:
        """`on_wait` tells the holder that someone has joined the line."""
        self._on_wait = on_wait
        self._changed = threading.Condition()
        self._line: deque[int] = deque()
        """The holder's thread, and then those that wait."""
        self._taken_at = 0.0
        self.progress = 0
        """Grows while the holder is working, so that the watchdog can tell when it has hung."""

    def __enter__(self) -> None:
        with self._changed:
            self._line.append(me := threading.get_ident())
            if self.contended:
                self._on_wait()
            self._changed.wait_for(lambda: self._line[0] == me)
        self._taken_at = time.monotonic()
        self.note_progress()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._line.popleft()
            self._changed.notify_all()

    @property
    def held(self) -> bool:
        return bool(self._line)

    @property
    def contended(self) -> bool:
        return len(self._line) > 1

    def note_progress(self) -> None:
        self.progress += 1

    def yield_if_contended(self) -> None:
        """If the holder has had its turn, let those that wait have theirs."""
        self.note_progress()
        if self.contended and time.monotonic() - self._taken_at > _TURN_SECONDS:
            self.__exit__()
            self.__enter__()
