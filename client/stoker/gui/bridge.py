"""The base classes of `Bridge` and `Job`, to which each toolkit adds its signals and its timer.

Everything here runs on the UI thread. That thread collects the background tasks' events on a timer,
so that no other thread ever calls the toolkit.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVarTuple, Unpack, overload

from stoker.api.client import Client
from stoker.api.conversation import Content, Conversation
from stoker.api.keywords import F, Format, Messages, ReloadKeywords, SendKeywords
from stoker.core.arguments import ModelName
from stoker.core.generation import Token
from stoker.core.logs import log
from stoker.core.worker_state import WorkerState
from stoker.gui import tasks
from stoker.gui.tasks import FINAL_SIGNALS, BackgroundTask, Event
from stoker.structured.typed_output import Partial
from stoker_protocol.completions import ChatCompletion
from stoker_protocol.errors import AbortedError
from stoker_protocol.results import ModelInfo, Progress, StoredModel

if TYPE_CHECKING:  # `typing.TypeVar` has `default` only from Python 3.13.
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")

_BUSY_MILLISECONDS = 8
_IDLE_MILLISECONDS = 100
_TICK_BUDGET_SECONDS = 0.004  # A backlog is spread over several ticks, so the window can repaint.

Listener = Callable[[Event], object]


class EventPump:
    """Starts a bridge's background tasks, and delivers their events on the UI thread."""

    def __init__(
        self, client: Client, on_worker_event: Listener, set_timer: Callable[[int], None]
    ) -> None:
        """`set_timer` restarts the toolkit's timer, to call `tick` after that many milliseconds."""
        self.client = client
        self._on_worker_event = on_worker_event
        self._set_timer = set_timer
        self._listeners: dict[BackgroundTask, Listener] = {}
        self._ordered_tasks: deque[BackgroundTask] = deque()
        self._worker_events: deque[Event] = deque()
        self._delivering: set[BackgroundTask] = set()
        self.closed = False
        post = self._worker_events.append
        self._subscriptions = [
            client.on_state(lambda state: post(Event("state_changed", (state,)))),
            client.on_worker_lost(partial(post, Event("worker_lost"))),
            client.on_worker_back(partial(post, Event("worker_back"))),
        ]
        set_timer(_IDLE_MILLISECONDS)

    def start(self, task: BackgroundTask, listener: Listener, *, ordered: bool) -> None:
        """An `ordered` task starts only when the earlier ordered tasks allow it."""
        if self.closed:
            return
        if not self._listeners:
            self._set_timer(_BUSY_MILLISECONDS)
        self._listeners[task] = listener
        if ordered:
            self._ordered_tasks.append(task)
            self._launch_next_ordered()
        else:
            task.launch()

    def tick(self) -> None:
        # Set the timer first: a slot may open a modal dialog, and other jobs must keep running.
        self._set_timer(_BUSY_MILLISECONDS if self._listeners else _IDLE_MILLISECONDS)
        self._launch_next_ordered()
        deadline = time.monotonic() + _TICK_BUDGET_SECONDS
        while self._worker_events and not self.closed:
            self._on_worker_event(self._worker_events.popleft())
        while sum(map(self._deliver_one, list(self._listeners))) and time.monotonic() < deadline:
            pass

    def close(self) -> None:
        """Stop every task, and deliver no more events."""
        self.closed = True
        for unsubscribe in self._subscriptions:
            unsubscribe()
        for task in self._listeners:
            task.stop()
        self._listeners.clear()
        self._ordered_tasks.clear()

    def _launch_next_ordered(self) -> None:
        while self._ordered_tasks and self._ordered_tasks[0].next_may_start:
            self._ordered_tasks.popleft()
        if self._ordered_tasks and not self._ordered_tasks[0].launched:
            self._ordered_tasks[0].launch()

    def _deliver_one(self, task: BackgroundTask) -> bool:
        listener = self._listeners.get(task)
        # A slot may run a nested event loop. Its job's next event must wait until it returns.
        if listener is None or task in self._delivering:
            return False
        if (event := task.next_event(time.monotonic())) is None:
            return False
        if event.signal in FINAL_SIGNALS:
            del self._listeners[task]
            self._launch_next_ordered()
        self._delivering.add(task)
        try:
            listener(event)
        finally:
            self._delivering.remove(task)
        return True


Callbacks = Mapping[str, Callable[..., object]]


class BridgeLoadKeywords(ReloadKeywords, total=False):
    """The keyword arguments of `Bridge.load`."""

    timeout: float | None


class BridgeChatKeywords(SendKeywords[F], total=False):
    """The keyword arguments of `Bridge.chat`."""

    batch_tokens: int | None
    batch_seconds: float | None


class TypedSignal(Protocol[*Ts]):
    """What an app can do with a signal in either toolkit."""

    def connect(self, slot: Callable[[*Ts], object], /) -> object: ...
    def disconnect(self, slot: Callable[[*Ts], object], /) -> object: ...


class BaseJob(Generic[T]):
    """The toolkit-independent part of a `Job`, which turns its task's events into signals.

    Type checkers see this class as each toolkit's `Job`, because `BaseBridge` cannot be generic in
    a class that is itself generic.
    """

    progress: TypedSignal[Progress]
    tokens: TypedSignal[list[Token]]
    reasoning: TypedSignal[str]
    text: TypedSignal[str]
    partial: TypedSignal[Partial[T]]
    finished: TypedSignal[T]
    failed: TypedSignal[Exception]
    _task: BackgroundTask

    def stop(self) -> None:
        """Stop the job. A running chat finishes with "abort". Others fail with `AbortedError`."""
        self._task.stop()

    def _on_event(self, callbacks: Callbacks, event: Event) -> None:
        signal, arguments = event
        if signal == "failed" and not self._has_failure_slot():
            (error,) = arguments
            if isinstance(error, Exception) and not isinstance(error, AbortedError):
                log.error("A job failed, and nothing is connected to `failed`", exc_info=error)
        if signal in FINAL_SIGNALS:
            self._emit_final(event)
        elif signal == "approve":
            self._ask(callbacks[signal], *arguments)
        elif signal in callbacks:
            callbacks[signal](*arguments)
        else:
            emit(self, event)

    def _ask(self, approve: Callable[..., object], decision: Any, *call: Any) -> None:
        """Pass the app's decision to the task's thread, which waits for it."""
        try:
            decision.set_result(not self._task.stopped and approve(*call))
        except Exception as error:
            decision.set_exception(error)

    def _has_failure_slot(self) -> bool:
        raise NotImplementedError

    def _emit_final(self, event: Event) -> None:
        emit(self, event)


class BaseBridge:
    """The toolkit-independent part of a `Bridge`: the calls that start jobs."""

    state_changed: TypedSignal[WorkerState]
    worker_lost: TypedSignal[()]
    worker_back: TypedSignal[()]
    _pump: EventPump
    _job_class: Callable[..., BaseJob[Any]]

    def load(self, model: ModelName, **options: Unpack[BridgeLoadKeywords]) -> BaseJob[ModelInfo]:
        """Load a model, and finish with its `ModelInfo`. Later loads and chats wait for it."""
        work = partial(tasks.load, self._pump.client, model, {**options})
        return self._start(work, {}, ordered=True)

    def pull(self, model: ModelName, *, timeout: float | None = None) -> BaseJob[StoredModel]:
        """Download a model, and finish with its `StoredModel`. No other job waits for it."""
        work = partial(tasks.pull, self._pump.client, model, timeout)
        return self._start(work, {}, ordered=False)

    @overload
    def chat(
        self,
        messages: Messages | Conversation,
        content: Content | None = None,
        **keywords: Unpack[BridgeChatKeywords[Format]],
    ) -> BaseJob[ChatCompletion]: ...
    @overload
    def chat(
        self,
        messages: Messages | Conversation,
        content: Content | None = None,
        **keywords: Unpack[BridgeChatKeywords[type[T]]],
    ) -> BaseJob[T]: ...
    def chat(
        self,
        messages: Messages | Conversation,
        content: Content | None = None,
        **keywords: Unpack[BridgeChatKeywords[Any]],
    ) -> BaseJob[Any]:
        """Stream an answer, and finish with what `Conversation.send` would return.

        With a conversation, `content` is the next user message. Without `content`, the last
        answer is regenerated. Tools run on the job's thread, and `approve` on the UI thread.
        """
        defaults = messages._manager.defaults if isinstance(messages, Conversation) else {}
        approve = keywords.get("approve", defaults.get("approve"))
        callbacks = {"approve": approve} if callable(approve) else {}
        options = {k: _snapshot(v) for k, v in keywords.items() if k not in callbacks}
        arguments = (self._pump.client, _snapshot(messages), _snapshot(content), options)
        return self._start(
            partial(tasks.chat, *arguments, bool(callbacks)), callbacks, ordered=True
        )

    def resume(
        self,
        conversation: Conversation,
        *,
        batch_tokens: int | None = None,
        batch_seconds: float | None = None,
        timeout: float | None = None,
    ) -> BaseJob[ChatCompletion]:
        """Stream a conversation's `pending_answer` from its start, as `chat` would."""
        options = {"timeout": timeout, "batch_tokens": batch_tokens, "batch_seconds": batch_seconds}
        return self._start(partial(tasks.resume, conversation, options), {}, ordered=True)

    def run(
        self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs
    ) -> BaseJob[T]:
        """Call a function on another thread. Its `on_...` and `approve` run on the UI thread.

        Stopping the job cancels the function's open client calls, and its later ones raise
        `AbortedError`.
        """
        callbacks = {
            k: v
            for k, v in keywords.items()
            if (k.startswith("on_") or k == "approve") and callable(v)
        }
        others = {k: v for k, v in keywords.items() if k not in callbacks}
        work = partial(tasks.run, function, arguments, others, [*callbacks])
        return self._start(work, callbacks, ordered=False)

    def _start(
        self, work: Callable[[BackgroundTask], object], callbacks: Callbacks, *, ordered: bool
    ) -> BaseJob[Any]:
        job = self._job_class(self)
        job._task = BackgroundTask(work)
        self._pump.start(job._task, partial(job._on_event, callbacks), ordered=ordered)
        return job


def emit(source: object, event: Event) -> None:
    getattr(source, event.signal).emit(*event.arguments)


def _snapshot(items: Any) -> Any:
    """Copy the list, because the app may change it before the task's thread has read it."""
    if not isinstance(items, list):
        return items
    return [dict(each) if isinstance(each, dict) else each for each in items]
