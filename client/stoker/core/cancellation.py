"""Cancels the client calls that a function makes, from outside that function."""

import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Protocol, TypeVar
from weakref import WeakSet

from stoker_protocol.errors import AbortedError, StokerError

T = TypeVar("T")


class Cancellable(Protocol):
    """A call, or a nested `CancelScope`."""

    def cancel(self, error: StokerError) -> None: ...


class CancelScope:
    """Tracks a function's client calls, so that any thread can cancel current and future ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: WeakSet[Cancellable] = WeakSet()
        self._error: StokerError | None = None
        self._returned = False

    def run(self, function: Callable[[], T]) -> T:
        """Run `function` in this scope.

        Cancelling has no effect after it returns, because its result may be a stream that is still
        in use.
        """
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
    """Add a started call or a scope to the current scope, if there is one."""
    if scope := _current.get():
        scope._add(member)


def scope_context() -> Context:
    """Return a context for another thread, which holds only the current scope."""
    (context := Context()).run(_current.set, _current.get())
    return context


def raise_if_cancelled() -> None:
    if (scope := _current.get()) and scope._error:
        raise AbortedError(scope._error.message)
