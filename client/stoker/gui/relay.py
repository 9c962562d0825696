"""Launches a bridge's chores and hands their events to the app. It belongs to the UI thread.

The UI thread fetches events on a timer, so that no other thread ever touches the toolkit.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from stoker.api.client import Client
from stoker.gui.background_task import ENDINGS, BackgroundTask
from stoker.gui.batcher import Event

_BUSY_MILLISECONDS = 8
_IDLE_MILLISECONDS = 100
_SECONDS_PER_TICK = 0.004  # A backlog is spread over ticks, so that the window can paint.

Listener = Callable[[Event], object]


class Relay:
    def __init__(self, client: Client, announce: Listener, wake_in: Callable[[int], None]) -> None:
        """`wake_in` sets the toolkit's one timer to call `tick` after so many milliseconds."""
        self.client = client
        self._announce = announce
        self._wake_in = wake_in
        self._listeners: dict[BackgroundTask, Listener] = {}
        self._line: deque[BackgroundTask] = deque()
        self._notices: deque[Event] = deque()
        self._in_slots: set[BackgroundTask] = set()
        self.closed = False
        self._subscriptions = [
            client.on_worker_lost(partial(self._notices.append, Event("worker_lost"))),
            client.on_worker_back(partial(self._notices.append, Event("worker_back"))),
        ]
        wake_in(_IDLE_MILLISECONDS)

    def start(self, chore: BackgroundTask, listener: Listener, *, in_line: bool) -> None:
        if self.closed:
            return
        if not self._listeners:
            self._wake_in(_BUSY_MILLISECONDS)
        self._listeners[chore] = listener
        if in_line:
            self._line.append(chore)
            self._advance_line()
        else:
            chore.launch()

    def tick(self) -> None:
        # First, since a slot may open a modal dialog, and other jobs must go on behind it.
        self._wake_in(_BUSY_MILLISECONDS if self._listeners else _IDLE_MILLISECONDS)
        self._advance_line()
        deadline = time.monotonic() + _SECONDS_PER_TICK
        while self._notices and not self.closed:
            self._announce(self._notices.popleft())
        while sum(map(self._deliver_one, list(self._listeners))) and time.monotonic() < deadline:
            pass

    def close(self) -> None:
        """Stop every chore, and deliver nothing more."""
        self.closed = True
        for unsubscribe in self._subscriptions:
            unsubscribe()
        for chore in self._listeners:
            chore.stop()
        self._listeners.clear()
        self._line.clear()

    def _advance_line(self) -> None:
        while self._line and self._line[0].makes_way:
            self._line.popleft()
        if self._line and not self._line[0].launched:
            self._line[0].launch()

    def _deliver_one(self, chore: BackgroundTask) -> bool:
        listener = self._listeners.get(chore)
        # A slot that runs the event loop must not be overtaken by its own job's next event.
        if listener is None or chore in self._in_slots:
            return False
        if (event := chore.take(time.monotonic())) is None:
            return False
        if event.signal in ENDINGS:
            del self._listeners[chore]
            self._advance_line()
        self._in_slots.add(chore)
        try:
            listener(event)
        finally:
            self._in_slots.remove(chore)
        return True
