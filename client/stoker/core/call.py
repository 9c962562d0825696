"""A call in progress: what it asks the worker next, and what it makes of each reply.

A call belongs to the I/O thread. Other threads use `wait`, `wait_async` and `cancel` alone.

Lets `interrupt_generate` reach work that has no request open, such as a tool that is running.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

import msgspec

from stoker.core.cancellation import join_scope, raise_if_cancelled
from stoker.core.channels import CallbackThread, Channel
from stoker_protocol.errors import AbortedError, StokerError, WorkerCrashedError
from stoker_protocol.messages import CRASHES_TO_FAIL, CRASHES_TO_RUN_ALONE, Request
from stoker_protocol.results import Progress

T = TypeVar("T")

OnProgress = Callable[[Progress], object]

# macOS ends a process that has used up the memory with a SIGKILL that looks like an operator's.
# Kills therefore count as crashes too, once a call has seen this many without making progress.
_BLAMELESS_KILLS = 15

starts_parked = ContextVar("stoker_starts_parked", default=False)
"""Whether a call that is made now sends nothing until its maker unparks it."""


def new_id() -> str:
    return os.urandom(12).hex()


class CallConnection(Protocol):
    """What a call needs of its connection. Only `post` is safe on other threads."""

    @property
    def online(self) -> bool: ...
    def post(self, command: Callable[[], object]) -> None: ...
    def submit(self, call: "Call[Any]") -> None: ...
    def start(self, call: "Call[Any]") -> None: ...
    def advance(self, call: "Call[Any]") -> None: ...
    def withdraw(self, call: "Call[Any]") -> None: ...
    def remove(self, call: "Call[Any]") -> None: ...


class Call(Generic[T]):
    is_local = False
    """Whether it only reads the client's own state, which a cancelled scope still allows."""

    def __init__(
        self,
        connection: CallConnection,
        timeout: float | None,
        on_progress: OnProgress | None = None,
        *,
        calls_back: bool = False,
    ) -> None:
        if not self.is_local:
            raise_if_cancelled()
        self.uuid = new_id()
        self.timeout = timeout
        self.client_id: str | None = None
        """For a connection that speaks for several clients."""
        self.finish: Callable[[Any], T] = lambda answer: answer
        """Makes the result from the answer, on the thread that waits."""
        self.results: Channel[T] = Channel(self._nudge)
        self.ended = False
        self.asked: str | None = None
        """The uuid of the request whose reply it waits for."""
        self.parked = starts_parked.get()
        """Whether it holds its request back, as it does after a stopping worker has refused it."""
        self.waited = 0.0
        self.waited_offline = 0.0
        """Seconds since it last made progress, and how many of those had no worker."""
        self._connection = connection
        self._on_progress = on_progress
        self._callbacks = CallbackThread(self._nudge) if on_progress or calls_back else None

    def wait(self) -> T:
        join_scope(self)
        try:
            return self.finish(self.results.get())
        finally:
            self.cancel()

    async def wait_async(self) -> T:
        join_scope(self)
        try:
            return self.finish(await self.results.aget())
        finally:
            self.cancel()

    def cancel(self, error: StokerError | None = None) -> None:
        """End it, and give any waiter `error`. It takes no lock, so a finaliser may call it."""
        if error or not self.ended:  # One that has ended can still have callbacks to discard.
            self._connection.post(partial(self.abandon, error))

    def resume_from(self, earlier: Any) -> None:
        """Before it starts, take over from a call that has ended with its connection."""

    def _nudge(self) -> None:
        self._connection.post(partial(self._connection.advance, self))

    # The rest runs on the I/O thread.

    @property
    def wants_reply(self) -> bool:
        return True

    def on_start(self) -> None:
        """Its connection has taken it up, after all that the app asked before."""

    def next_request(self) -> Request:
        raise NotImplementedError

    def on_return(self, content: object) -> None:
        raise NotImplementedError

    def on_throw(self, error: StokerError) -> None:
        self.end(error)

    def on_progress(self, progress: Progress) -> None:
        if self._on_progress:
            self._deliver(self._on_progress, progress)

    def on_turned_away(self) -> None:
        self.parked = True

    def on_lost(self, *, drained: bool) -> None:
        """The connection has gone, and the worker may have too."""

    def on_back(self, *, new_worker: bool, stopped: bool) -> None:
        """A worker answers again. `stopped` says that the last one was stopped from outside."""

    def age(self, seconds: float) -> None:
        if self.asked or self.wants_reply:
            self.waited += seconds
            self.waited_offline += 0 if self._connection.online else seconds

    def interrupt(self) -> None:
        """Stop its work. A call that is answered at once has none."""

    def end(self, error: StokerError | None = None) -> None:
        """The caller hears of the end only after its callbacks have had everything before it."""
        if self.ended:
            return
        self.ended = True
        self._connection.remove(self)
        self._deliver(self.results.close, error)
        if self._callbacks:
            self._callbacks.errands.close()

    def abandon(self, error: StokerError | None = None) -> None:
        """End now, without waiting for a callback that may be blocked."""
        self.results.close(error)
        if self._callbacks:
            self._callbacks.errands.close(discard=True)
        self.end(error)

    def _deliver(self, function: Callable[..., object], *arguments: object) -> None:
        if self._callbacks:
            self._callbacks.send(function, *arguments)
        else:
            function(*arguments)


class ControlCall(Call[T]):
    """One request that is safe to send again, and its one reply."""

    def __init__(
        self,
        connection: CallConnection,
        request: Callable[..., Request],
        returns: type[T],
        timeout: float | None = None,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(connection, timeout)
        self._request = request(uuid=self.uuid)
        self._returns = returns
        self._then = then

    def next_request(self) -> Request:
        return self._request

    def on_return(self, content: object) -> None:
        answer = msgspec.convert(content, self._returns)
        self._then()
        self.results.put(answer)
        self.end()


class LocalCall(Call[T]):
    """Runs a function on the I/O thread, and asks the worker nothing."""

    is_local = True

    def __init__(self, connection: CallConnection, function: Callable[[], T]) -> None:
        super().__init__(connection, None)
        self._function = function

    def on_start(self) -> None:
        self.results.put(self._function())
        self.end()


class ComputeCall(Call[T]):
    """A call that makes the worker compute, and so may be what kills it."""

    crashes = 0
    """How many workers have crashed while this was running, since it last made progress."""
    _kills = 0
    _had_turn = False
    _suspected = False

    def clear_crashes(self) -> None:
        self.crashes = self._kills = 0

    def resume_from(self, earlier: Self) -> None:
        self.crashes = earlier.crashes + earlier._suspected

    def on_progress(self, progress: Progress) -> None:
        self._had_turn = progress.stage != "queue" or progress.progress == 1
        super().on_progress(progress)

    def on_lost(self, *, drained: bool) -> None:
        # One that was only waiting for its turn alone cannot have been the cause.
        was_running = self._had_turn or self.crashes < CRASHES_TO_RUN_ALONE
        self._suspected = self.asked is not None and was_running and not drained
        self._had_turn = False

    def on_back(self, *, new_worker: bool, stopped: bool) -> None:
        if self._suspected and new_worker:
            self._kills += stopped
            self.crashes += not stopped or self._kills > _BLAMELESS_KILLS
        self._suspected = False
        if self.crashes >= CRASHES_TO_FAIL:
            message = f"The worker died {self.crashes} times on this request, the last time alone"
            self.end(WorkerCrashedError(message, crashes=self.crashes))

    def interrupt(self) -> None:
        self.end(AbortedError("The call was interrupted"))


C = TypeVar("C", bound=Call[Any])


class InterruptWatch(Call[None]):
    """A call that sends nothing, and records whether it was interrupted inside its `with` block."""

    def __init__(self, connection: CallConnection) -> None:
        super().__init__(connection, None)
        self._connection = connection
        self._interrupted = False

    def __enter__(self) -> Self:
        self._connection.submit(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def was_interrupted(self) -> bool:
        """Counts every interrupt made so far. Raises `AbortedError` if the client is closed."""
        self._connection.submit(lookup := LocalCall(self._connection, lambda: self._interrupted))
        return lookup.results.get()

    def start(self, begin: Callable[[], C]) -> C:
        """Begin a call. If there has been an interrupt, the call ends without sending anything."""
        token = starts_parked.set(True)
        try:
            call = begin()
        finally:
            starts_parked.reset(token)
        self._connection.post(partial(self._release, call))
        return call

    # The rest runs on the I/O thread.

    @property
    def wants_reply(self) -> bool:
        return False

    def interrupt(self) -> None:
        self._interrupted = True

    def _release(self, call: Call[Any]) -> None:
        call.parked = False
        if self._interrupted:
            call.interrupt()
        self._connection.advance(call)
