"""The queues between the I/O thread and other threads: results, callbacks and commands."""

import copy
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import zmq

from stoker.core.cancellation import scope_context
from stoker.core.logs import log

T = TypeVar("T")

_HIGH_WATER_MARK = 32


class ChannelClosedError(Exception):
    """The channel is closed, and all its items have been read."""


class Channel(Generic[T]):
    """A queue from the I/O thread to a reader on any thread, on asyncio or on trio.

    `put` never blocks. For backpressure, the writer checks `full`, and `on_space` is called when
    the channel stops being full.
    """

    def __init__(self, on_space: Callable[[], object] = lambda: None) -> None:
        self._on_space = on_space
        self._lock = threading.Lock()
        self._items: deque[T] = deque()
        self._close_error: Exception | None = None
        self._waiters: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._items)

    @property
    def full(self) -> bool:
        return len(self._items) >= _HIGH_WATER_MARK

    def put(self, *items: T) -> None:
        with self._lock:
            if self._close_error is None:
                self._items.extend(items)
        self._wake()

    def close(self, error: Exception | None = None, *, discard: bool = False) -> None:
        """Make `get` raise `error` after the last item. Only the first close sets the error."""
        with self._lock:
            self._close_error = self._close_error or error or ChannelClosedError()
            if discard:
                self._items.clear()
        self._wake()

    def get(self) -> T:
        while True:
            (waiter := threading.Lock()).acquire()
            if taken := self._take(waiter.release):
                return taken[0]
            # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
            while not waiter.acquire(timeout=1):
                pass

    async def aget(self) -> T:
        import anyio.lowlevel

        # Yield to the event loop even when there is no need to wait.
        if self._items or self._close_error:
            await anyio.lowlevel.checkpoint()
        while True:
            arrived = anyio.Event()
            if taken := self._take(_threadsafe(arrived.set)):
                return taken[0]
            await arrived.wait()

    async def aget_all(self) -> list[T]:
        """Wait for at least one item, and return all the queued items."""
        items = [await self.aget()]
        while self._items and (taken := self._take(lambda: None)):
            items += taken
        return items

    def _take(self, wake: Callable[[], object]) -> tuple[T] | None:
        """Return the next item in a tuple, or else register `wake` and return None."""
        with self._lock:
            if self._items:
                item = self._items.popleft()
                if len(self._items) == _HIGH_WATER_MARK - 1:
                    self._on_space()
                return (item,)
            if self._close_error:
                raise copy.copy(self._close_error)  # Several readers must not share one traceback.
            self._waiters.append(wake)
            return None

    def _wake(self) -> None:
        with self._lock:
            waiters, self._waiters = self._waiters, []
        for wake in waiters:
            with suppress(RuntimeError):  # The waiter's event loop has closed.
                wake()


def _threadsafe(function: Callable[[], object]) -> Callable[[], object]:
    """Wrap `function` so that any thread can schedule it on the current event loop.

    `anyio.from_thread` would block until the loop runs it, and the I/O thread must never block.
    """
    import anyio.lowlevel

    loop: Any = anyio.lowlevel.current_token().native_token
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    return lambda: schedule(function)


P = ParamSpec("P")


class CallbackThread:
    """Runs an app's callbacks in order on their own thread, so they cannot block the I/O thread."""

    def __init__(self, on_space: Callable[[], object] = lambda: None) -> None:
        self._queue: Channel[Callable[[], object]] = Channel(on_space)
        # A callback's own client calls belong to the cancel scope of the call that it serves.
        run = partial(scope_context().run, self._run)
        threading.Thread(target=run, name="stoker-callbacks", daemon=True).start()

    def send(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._queue.put(partial(callback, *args, **kwargs))

    @property
    def full(self) -> bool:
        return self._queue.full

    def close(self, *, discard: bool = False) -> None:
        """End the thread after the queued callbacks, or without them if `discard` is set."""
        self._queue.close(discard=discard)

    def _run(self) -> None:
        with suppress(ChannelClosedError):
            while True:
                callback = self._queue.get()
                try:
                    callback()
                except BaseException:  # Even `sys.exit()` in a callback must not hang its call.
                    log.exception("A callback raised. Its call carries on.")


Command = Callable[[], object]


class CommandQueue:
    """Passes functions from any thread to the I/O thread, and wakes it through a socket pair."""

    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._wakeup_writer, self._wakeup_reader = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._wakeup_reader.setblocking(False)

    def post(self, command: Command) -> None:
        """Queue a command. This is lock-free, so a finaliser or a signal handler may call it."""
        self._commands.append(command)
        with suppress(OSError):  # The socket is full of earlier wake-ups, or is closed.
            self._wakeup_writer.send(b"!")

    def wait(self, sockets: Iterable[zmq.SyncSocket], seconds: float) -> None:
        """Return when there is a command, when a socket can be read, or after `seconds`."""
        watched: list[Any] = [
            (each, zmq.POLLIN) for each in (self._wakeup_reader.fileno(), *sockets)
        ]
        ready: dict[Any, int] = dict(zmq.zmq_poll(watched, int(seconds * 1000)))
        if self._wakeup_reader.fileno() in ready:
            with suppress(BlockingIOError):
                self._wakeup_reader.recv(65536)

    def take(self) -> Command | None:
        try:
            return self._commands.popleft()
        except IndexError:
            return None

    def close(self) -> None:
        self._wakeup_writer.close()
        self._wakeup_reader.close()
