"""The base classes of calls. A call chooses its next request and handles each reply.

The I/O thread owns every call. Other threads use only `wait`, `wait_async` and `cancel`.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

import msgspec

from stoker.core.cancellation import join_scope, raise_if_cancelled
from stoker.core.channels import CallbackThread, Channel
from stoker_protocol.errors import (
    AbortedError,
    AnswerNotFoundError,
    ModelNotFoundError,
    StokerError,
    WorkerCrashedError,
)
from stoker_protocol.messages import (
    CRASHES_TO_FAIL,
    CRASHES_TO_RUN_ALONE,
    DeleteAnswer,
    DeleteModel,
    Request,
)
from stoker_protocol.results import Progress

T = TypeVar("T")

OnProgress = Callable[[Progress], object]

# A worker that is killed from outside normally does not count as a crash. But macOS, and daemons
# such as earlyoom, end a process that runs out of memory with the same SIGKILL that an operator
# sends. So kills do count once a call has seen this many without making progress. Using up the
# memory takes time, so a kill that comes sooner after the call was sent is not one of them.
_MAX_UNCOUNTED_KILLS, _MIN_SECONDS_TO_EXHAUST_MEMORY = 15, 1.0

# A worker can die between a delete and its reply. The next worker then finds nothing to delete.
_ERROR_IF_ALREADY_DONE: dict[type[Request] | None, type[StokerError]] = {
    DeleteAnswer: AnswerNotFoundError,
    DeleteModel: ModelNotFoundError,
}

_start_deferred = ContextVar("stoker_start_deferred", default=False)
"""The initial value of `Call.deferred`, which `InterruptWatch.start` sets for a new call."""


def new_id() -> str:
    return os.urandom(12).hex()


class CallConnection(Protocol):
    """The part of `Connection` that calls use. Other threads may only `post` and `submit`."""

    @property
    def online(self) -> bool: ...
    def post(self, command: Callable[[], object]) -> None: ...
    def submit(self, call: "Call[Any]") -> None: ...
    def start(self, call: "Call[Any]") -> None: ...
    def send_next(self, call: "Call[Any]") -> None: ...
    def drop_request(self, call: "Call[Any]") -> None: ...
    def remove(self, call: "Call[Any]") -> None: ...


class Call(Generic[T]):
    """One API call, which can span several requests and several workers."""

    is_local = False
    """Whether the call only reads client state, which is allowed even in a cancelled scope."""

    def __init__(
        self,
        connection: CallConnection,
        timeout: float | None,
        on_progress: OnProgress | None = None,
        *,
        has_callbacks: bool = False,
    ) -> None:
        if not self.is_local:
            raise_if_cancelled()
        self.uuid = new_id()
        self.timeout = timeout
        self.client_id: str | None = None
        """Overrides the connection's client id, so that one connection can carry many clients."""
        self.finish: Callable[[Any], T] = lambda answer: answer
        """Converts the reply to the caller's result. It runs on the thread that waits."""
        self.results: Channel[T] = Channel(self._post_send_next)
        self.ended = False
        self.pending_uuid: str | None = None
        """The uuid of the request that has been sent and not yet answered."""
        self.request_type: type[Request] | None = None
        """The type of the request that was sent last."""
        self.lost_a_reply = False
        """Whether a connection was lost with a request unanswered, which may have taken effect."""
        self.deferred = _start_deferred.get()
        """Whether sending is postponed, as it is after a draining worker rejects the request."""
        self.seconds_waiting = 0.0
        """The time since the call last made progress."""
        self.seconds_offline = 0.0
        """The part of `seconds_waiting` during which no worker was connected."""
        self.suspension_notice: str | None = None
        """Says why, if the call waits for a suspension to end. `timeout` then does not apply."""
        self.progress: Progress | None = None
        """The latest progress of the request that has not yet been answered."""
        self._connection = connection
        self._on_progress = on_progress
        self._callbacks = (
            CallbackThread(self._post_send_next) if on_progress or has_callbacks else None
        )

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
        """End the call, and raise `error` in its waiter. This is lock-free, for finalisers."""
        if error or not self.ended:  # A call that has ended can still have callbacks to discard.
            self._connection.post(partial(self.abandon, error))

    def reject(self, error: StokerError) -> None:
        """Fail a call that no I/O thread will ever run."""
        self.results.close(error)

    def resume_from(self, earlier: Any) -> None:
        """Before starting, take over the progress of a call whose connection has closed."""

    def _post_send_next(self) -> None:
        self._connection.post(partial(self._connection.send_next, self))

    # The methods below run on the I/O thread.

    @property
    def ready_to_send(self) -> bool:
        """Whether the call wants its next request sent. A slow reader makes this false."""
        return True

    def on_start(self) -> None:
        """The connection has registered this call, after every call submitted before it."""

    def next_request(self) -> Request:
        raise NotImplementedError

    def on_return(self, content: object) -> None:
        raise NotImplementedError

    def on_throw(self, error: StokerError) -> None:
        if self.lost_a_reply and type(error) is _ERROR_IF_ALREADY_DONE.get(self.request_type):
            return self.on_return(None)
        self.end(error)

    def on_progress(self, progress: Progress) -> None:
        if self._on_progress:
            self._deliver(self._on_progress, progress)

    def send_deferred(self, *, interrupted: bool) -> None:
        """Release a call that `InterruptWatch.start` held back."""
        self.deferred = False
        if interrupted:
            self.interrupt()
        self._connection.send_next(self)

    def on_unavailable(self) -> None:
        """A draining worker has rejected the request, so keep it for the next worker."""
        self.deferred = True

    def on_disconnect(self, *, drained: bool) -> None:
        """The connection is lost. `drained` means that the worker was shutting down."""

    def on_reconnect(self, *, new_worker: bool, stopped: bool) -> None:
        """A worker is connected. `stopped` means that the previous one was killed from outside."""

    def tick(self, seconds: float) -> None:
        """Add elapsed time to the timeout counters, unless the call is paused for its reader."""
        if self.pending_uuid or self.ready_to_send:
            self.seconds_waiting += seconds
            self.seconds_offline += 0 if self._connection.online else seconds

    def interrupt(self) -> None:
        """Stop the call's work. By default, a call has no work to stop."""

    def end(self, error: StokerError | None = None) -> None:
        """End the call. Its waiter is woken only after all its queued callbacks have run."""
        if self.ended:
            return
        self.ended = True
        self._connection.remove(self)
        self._deliver(self.results.close, error)
        if self._callbacks:
            self._callbacks.close()

    def abandon(self, error: StokerError | None = None) -> None:
        """End the call at once, and discard its queued callbacks, as one may be blocked."""
        self.results.close(error)
        if self._callbacks:
            self._callbacks.close(discard=True)
        self.end(error)

    def _deliver(self, function: Callable[..., object], *arguments: object) -> None:
        """Call `function` after the queued callbacks, or at once if the call has no callbacks."""
        if self._callbacks:
            self._callbacks.send(function, *arguments)
        else:
            function(*arguments)


class ControlCall(Call[T]):
    """A call with one request, which is safe to send again, and one reply."""

    def __init__(
        self,
        connection: CallConnection,
        request: Callable[..., Request],
        returns: type[T],
        timeout: float | None = None,
        on_success: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(connection, timeout)
        self._request = request(uuid=self.uuid)
        self._returns = returns
        self._on_success = on_success

    def next_request(self) -> Request:
        return self._request

    def on_return(self, content: object) -> None:
        answer = msgspec.convert(content, self._returns)
        self._on_success()
        self.results.put(answer)
        self.end()


class LocalCall(Call[T]):
    """Runs a function on the I/O thread, without sending a request."""

    is_local = True

    def __init__(self, connection: CallConnection, function: Callable[[], T]) -> None:
        super().__init__(connection, None)
        self._function = function

    def on_start(self) -> None:
        self.results.put(self._function())
        self.end()


class ComputeCall(Call[T]):
    """A call that makes the worker compute, and so counts the crashes that it may have caused."""

    crashes = 0
    """How many workers have crashed while running this call, since it last made progress."""
    _kills = 0
    _seconds_on_worker = 0.0
    _is_running = False
    _may_be_crash_cause = False
    """Whether the call was running when the connection was lost, other than by a drain."""

    def clear_crashes(self) -> None:
        self.crashes = self._kills = 0

    def tick(self, seconds: float) -> None:
        super().tick(seconds)
        self._seconds_on_worker += seconds if self.pending_uuid else 0.0

    def resume_from(self, earlier: Self) -> None:
        self.crashes = earlier.crashes + earlier._may_be_crash_cause

    def on_progress(self, progress: Progress) -> None:
        self._is_running = progress.stage != "queue" or progress.progress == 1
        super().on_progress(progress)

    def on_disconnect(self, *, drained: bool) -> None:
        # After repeated crashes, the worker queues a call to run alone. While the call is still in
        # that queue, it cannot have caused a crash.
        was_running = self._is_running or self.crashes < CRASHES_TO_RUN_ALONE
        self._may_be_crash_cause = self.pending_uuid is not None and was_running and not drained
        self._is_running = False

    def on_reconnect(self, *, new_worker: bool, stopped: bool) -> None:
        if self._may_be_crash_cause and new_worker:
            suspicious = stopped and self._seconds_on_worker >= _MIN_SECONDS_TO_EXHAUST_MEMORY
            self._kills += suspicious
            self.crashes += not stopped or (suspicious and self._kills > _MAX_UNCOUNTED_KILLS)
        self._may_be_crash_cause, self._seconds_on_worker = False, 0.0
        if self.crashes >= CRASHES_TO_FAIL:
            message = f"The worker died {self.crashes} times on this request, the last time alone"
            self.end(WorkerCrashedError(message, crashes=self.crashes))

    def interrupt(self) -> None:
        self.end(AbortedError("The call was interrupted"))


C = TypeVar("C", bound=Call[Any])


class InterruptWatch(Call[None]):
    """Lets `interrupt_generate` reach client-side work with no open request, such as a tool."""

    def __init__(self, connection: CallConnection) -> None:
        super().__init__(connection, None)
        self._connection = connection
        self._interrupted = False
        self.stopped: Future[None] = Future()
        """Done once the work has been interrupted or cancelled, or has ended."""

    def __enter__(self) -> Self:
        self._connection.submit(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def was_interrupted(self) -> bool:
        """Whether an interrupt has occurred so far. Raises `AbortedError` on a closed client."""
        self._connection.submit(lookup := LocalCall(self._connection, self.stopped.done))
        return lookup.results.get()

    def start(self, create_call: Callable[[], C]) -> C:
        """Create a call. If an interrupt has already occurred, it ends without being sent."""
        token = _start_deferred.set(True)
        try:
            call = create_call()
        finally:
            _start_deferred.reset(token)
        self._connection.post(lambda: call.send_deferred(interrupted=self._interrupted))
        return call

    # The methods below run on the I/O thread.

    @property
    def ready_to_send(self) -> bool:
        return False

    def interrupt(self) -> None:
        self._interrupted = True
        self._set_stopped()

    def end(self, error: StokerError | None = None) -> None:
        super().end(error)
        self._set_stopped()

    def _set_stopped(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result(None)
