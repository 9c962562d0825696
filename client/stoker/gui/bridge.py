"""The calls of a bridge and of a job, which each toolkit completes with its signals and timer.

Launches a bridge's chores and hands their events to the app. It belongs to the UI thread.

The UI thread fetches events on a timer, so that no other thread ever touches the toolkit.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

from stoker.api.client import Client
from stoker.api.conversation import Content, Conversation
from stoker.api.keywords import ConversationKeywords, Messages, ReloadKeywords
from stoker.core.arguments import ModelName
from stoker.core.logs import log
from stoker.gui import tasks
from stoker.gui.tasks import ENDINGS, BackgroundTask, Event
from stoker_protocol.errors import AbortedError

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


Hooks = Mapping[str, Callable[..., object]]


class LoadKeywords(ReloadKeywords, total=False):
    timeout: float | None


class ChatKeywords(ConversationKeywords, total=False):
    tool_results: Mapping[str, object] | None


class JobFace:
    _chore: BackgroundTask

    def stop(self) -> None:
        """An answer that has begun finishes with "abort". Other work fails with `AbortedError`."""
        self._chore.stop()

    def _hear(self, hooks: Hooks, event: Event) -> None:
        signal, arguments = event
        if signal == "failed" and not self._failure_is_heard():
            (error,) = arguments
            if isinstance(error, Exception) and not isinstance(error, AbortedError):
                log.error("A job failed, and nothing is connected to `failed`", exc_info=error)
        if signal in ENDINGS:
            self._end(event)
        elif signal in hooks:
            hooks[signal](*arguments)
        else:
            emit(self, event)

    def _failure_is_heard(self) -> bool:
        raise NotImplementedError

    def _end(self, event: Event) -> None:
        emit(self, event)


J = TypeVar("J", bound=JobFace)


class BridgeFace(Generic[J]):
    _relay: Relay

    def load(self, model: ModelName, **options: Unpack[LoadKeywords]) -> J:
        """`client.reload`. Later loads and chats wait for it. It finishes with a `ModelInfo`."""
        task = partial(tasks.load, self._relay.client, model, {**options})
        return self._start(task, {}, in_line=True)

    def chat(
        self,
        messages: Messages | Conversation,
        content: Content | None = None,
        *,
        batch_tokens: int | None = None,
        batch_seconds: float | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> J:
        """Stream an answer, and finish with its `ChatCompletion`.

        A conversation is sent `content`, or with none it answers its last question again.
        """
        given = {**keywords, "batch_tokens": batch_tokens, "batch_seconds": batch_seconds}
        asked = (self._relay.client, _snapshot(messages), _snapshot(content), given)
        return self._start(partial(tasks.chat, *asked), {}, in_line=True)

    def run(self, function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> J:
        """Call any function on another thread. Its `on_...` callbacks run on the UI thread.

        Stopping the job cancels the function's open client calls, and its later ones raise
        `AbortedError`.
        """
        hooks = {k: v for k, v in keywords.items() if k.startswith("on_") and callable(v)}
        rest = {k: v for k, v in keywords.items() if k not in hooks}
        task = partial(tasks.run, function, arguments, rest, [*hooks])
        return self._start(task, hooks, in_line=False)

    def _start(self, task: Callable[[BackgroundTask], object], hooks: Hooks, *, in_line: bool) -> J:
        job = self._new_job()
        job._chore = BackgroundTask(task)
        self._relay.start(job._chore, partial(job._hear, hooks), in_line=in_line)
        return job

    def _new_job(self) -> J:
        raise NotImplementedError


def emit(source: object, event: Event) -> None:
    getattr(source, event.signal).emit(*event.arguments)


def _snapshot(items: Any) -> Any:
    """Another thread reads these later, when the app may have added to them."""
    if not isinstance(items, list):
        return items
    return [dict(each) if isinstance(each, dict) else each for each in items]
