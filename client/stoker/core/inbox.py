"""How other threads hand commands to the I/O thread, and wake it."""

import socket
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import zmq

Command = Callable[[], object]


class Inbox:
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
