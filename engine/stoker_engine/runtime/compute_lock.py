"""The lock that lets only one thread at a time run llama.cpp.

Each computation uses all cores and spin-waits between operations, so two at once are far slower
than one after the other.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

_TIME_SLICE_SECONDS = 0.08


class ComputeLock:
    """A first-in, first-out lock whose holder yields it after each time slice."""

    def __init__(self, on_wait: Callable[[], object] = lambda: None) -> None:
        """`on_wait` is called when a thread starts to wait, so that the holder can finish early."""
        self._on_wait = on_wait
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()
        """The id of the thread that holds the lock, followed by those of the waiting threads."""
        self._acquired_at = 0.0
        self.progress = 0
        """A counter that grows while the holder works, so that the watchdog can detect a hang."""

    def __enter__(self) -> None:
        with self._changed:
            self._queue.append(thread := threading.get_ident())
            if self.contended:
                self._on_wait()
            self._changed.wait_for(lambda: self._queue[0] == thread)
        self._acquired_at = time.monotonic()
        self.note_progress()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()

    @property
    def held(self) -> bool:
        return bool(self._queue)

    @property
    def contended(self) -> bool:
        return len(self._queue) > 1

    def note_progress(self) -> None:
        self.progress += 1

    def yield_if_contended(self, turns: int = 1) -> None:
        """If the holder's time slice is over, let the waiting threads run, and then reacquire."""
        self.note_progress()
        if self.contended and time.monotonic() - self._acquired_at > _TIME_SLICE_SECONDS:
            self.yield_turns(turns)

    def yield_turns(self, turns: int) -> None:
        """Go to the end of the queue this many times, or until no other thread waits."""
        for _ in range(turns):
            if self.contended:
                self.__exit__()
                self.__enter__()
