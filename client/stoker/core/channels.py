"""Carries items from the I/O thread to a reader on any thread, on asyncio or on trio.

Runs an app's callbacks in order, on a thread where they can block and harm no one else.

How other threads hand commands to the I/O thread, and wake it.
"""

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

_ROOM = 32


class ChannelClosedError(Exception):
    """The mailbox is empty, and nothing more will come."""


class Channel(Generic[T]):
    """`put` never waits. A writer looks at `full`, and hears by `on_room` when that has passed."""

    def __init__(self, on_room: Callable[[], object] = lambda: None) -> None:
        self._on_room = on_room
        self._lock = threading.Lock()
        self._items: deque[T] = deque()
        self._end: Exception | None = None
        self._sleepers: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._items)

    @property
    def full(self) -> bool:
        return len(self._items) >= _ROOM

    def put(self, *items: T) -> None:
        with self._lock:
            if self._end is None:
                self._items.extend(items)
        self._wake()

    def close(self, error: Exception | None = None, *, discard: bool = False) -> None:
        """After the last item, `get` raises the error. The first close is the one that counts."""
        with self._lock:
            self._end = self._end or error or ChannelClosedError()
            if discard:
                self._items.clear()
        self._wake()

    def get(self) -> T:
        while True:
            (asleep := threading.Lock()).acquire()
            if taken := self._take(asleep.release):
                return taken[0]
            while not asleep.acquire(timeout=1):  # On Windows, Ctrl-C cannot break an endless wait.
                pass

    async def aget(self) -> T:
        import anyio.lowlevel

        if self._items or self._end:  # Even a reader that never has to wait must let others run.
            await anyio.lowlevel.checkpoint()
        while True:
            arrived = anyio.Event()
            if taken := self._take(_from_any_thread(arrived.set)):
                return taken[0]
            await arrived.wait()

    async def aget_all(self) -> list[T]:
        """Wait for an item, and take all that there are."""
        items = [await self.aget()]
        while self._items and (taken := self._take(lambda: None)):
            items += taken
        return items

    def _take(self, wake: Callable[[], object]) -> tuple[T] | None:
        with self._lock:
            if self._items:
                item = self._items.popleft()
                if len(self._items) == _ROOM - 1:
                    self._on_room()
                return (item,)
            if self._end:
                raise copy.copy(self._end)  # Several readers must not share one traceback.
            self._sleepers.append(wake)
            return None

    def _wake(self) -> None:
        with self._lock:
            sleepers, self._sleepers = self._sleepers, []
        for wake in sleepers:
            with suppress(RuntimeError):  # Its event loop has closed.
                wake()


def _from_any_thread(function: Callable[[], object]) -> Callable[[], object]:
    """anyio's own bridge waits for the event loop, and the I/O thread must wait for no one."""
    import anyio.lowlevel

    loop: Any = anyio.lowlevel.current_token().native_token
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    return lambda: schedule(function)


P = ParamSpec("P")


class CallbackThread:
    def __init__(self, on_room: Callable[[], object] = lambda: None) -> None:
        self.errands: Channel[Callable[[], object]] = Channel(on_room)
        # A callback's own client calls belong to the cancel scope of the call that it serves.
        run = partial(scope_context().run, self._run)
        threading.Thread(target=run, name="stoker-callbacks", daemon=True).start()

    def send(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self.errands.put(partial(callback, *args, **kwargs))

    def _run(self) -> None:
        with suppress(ChannelClosedError):
            while True:
                errand = self.errands.get()
                try:
                    errand()
                except BaseException:  # Even `sys.exit()` in a callback must not strand its call.
                    log.exception("A callback raised. Its call carries on.")


Command = Callable[[], object]


class CommandQueue:
    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._ear.setblocking(False)

    def post(self, command: Command) -> None:
        """This takes no lock, so a finaliser or a signal handler may call it."""
        self._commands.append(command)
        with suppress(OSError):  # It has rung enough already, or has been closed.
            self._bell.send(b"!")

    def wait(self, sockets: Iterable[zmq.SyncSocket], seconds: float) -> None:
        """Return when there is a command, when a socket can be read, or after `seconds`."""
        watched: list[Any] = [(each, zmq.POLLIN) for each in (self._ear.fileno(), *sockets)]
        ready: dict[Any, int] = dict(zmq.zmq_poll(watched, int(seconds * 1000)))
        if self._ear.fileno() in ready:
            with suppress(BlockingIOError):
                self._ear.recv(65536)

    def take(self) -> Command | None:
        try:
            return self._commands.popleft()
        except IndexError:
            return None

    def close(self) -> None:
        self._bell.close()
        self._ear.close()
