"""Lets `interrupt_generate` reach work that has no request open, such as a tool that is running."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from stoker.core.call import Call, Lookup, starts_parked
from stoker.core.connection import Connection

C = TypeVar("C", bound=Call[Any])


class InterruptWatch(Call[None]):
    """A call that sends nothing, and records whether it was interrupted inside its `with` block."""

    def __init__(self, connection: Connection) -> None:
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
        self._connection.submit(lookup := Lookup(self._connection, lambda: self._interrupted))
        return lookup.mailbox.get()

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
