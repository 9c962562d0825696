"""Cancels the client calls that a function makes, from outside that function."""

import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Protocol, TypeVar
from weakref import WeakSet

from stoker_protocol.errors import AbortedError, StokerError

T = TypeVar("T")


class Cancellable(Protocol):
    """A call, or a scope inside another."""

    def cancel(self, error: StokerError) -> None: ...


class CancelScope:
    """Tracks the calls that a function makes. Any thread may cancel them, and all later ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: WeakSet[Cancellable] = WeakSet()
        self._error: StokerError | None = None
        self._returned = False

    def run(self, function: Callable[[], T]) -> T:
        """Once the function has returned, cancelling does nothing: its result may be a stream."""
        join_scope(self)
        token = _current.set(self)
        try:
            return function()
        finally:
            _current.reset(token)
            self._returned = True

    def cancel(self, error: StokerError | None = None) -> None:
        if self._returned:
            return
        with self._lock:
            self._error = error = error or AbortedError("The call was stopped")
            members = list(self._members)
        for each in members:
            each.cancel(error)

    def _add(self, member: Cancellable) -> None:
        with self._lock:
            self._members.add(member)
            error = self._error
        if error:
            member.cancel(error)


_current: ContextVar[CancelScope | None] = ContextVar("stoker_cancel_scope", default=None)


def join_scope(member: Cancellable) -> None:
    """Cancel `member` with the current scope, if there is one. It must have been started."""
    if scope := _current.get():
        scope._add(member)


def scope_context() -> Context:
    """A context with the current scope and nothing else, in which to run another thread."""
    (context := Context()).run(_current.set, _current.get())
    return context


def raise_if_cancelled() -> None:
    if (scope := _current.get()) and scope._error:
        raise AbortedError(scope._error.message)
