"""Lets the threads that run llama.cpp take turns on the cores.

Each uses all of them and spins between operations, so two at once are far slower than in turn.
"""

import threading
import time
from collections import deque

_TURN_SECONDS = 0.08


class Baton:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()
        """The holder's thread, and then those that wait."""
        self._taken_at = 0.0

    def __enter__(self) -> None:
        with self._changed:
            self._line.append(me := threading.get_ident())
            self._changed.wait_for(lambda: self._line[0] == me)
        self._taken_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._line.popleft()
            self._changed.notify_all()

    def offer(self) -> None:
        """If the holder has had its turn, let those that wait have theirs."""
        if len(self._line) > 1 and time.monotonic() - self._taken_at > _TURN_SECONDS:
            self.__exit__()
            self.__enter__()
