"""A client's calls as signals, on Tk's thread. docs/gui.md is the manual."""

import tkinter
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVarTuple

from stoker.api.client import Client
from stoker.core.generation import Token
from stoker.gui.bridge import BridgeFace, JobFace, Relay, emit
from stoker_protocol.results import Progress

__all__ = ["Bridge", "Job"]

Ts = TypeVarTuple("Ts")

_interpreters: set[object] = set()
"""Kept for good: Tcl aborts if one is freed on another thread, as a garbage collection can do."""


class _Signal(Generic[*Ts]):
    def __init__(self, bridge: "Bridge") -> None:
        self._bridge = bridge
        self._slots: list[Callable[[*Ts], object]] = []

    def connect(self, slot: Callable[[*Ts], object]) -> None:
        self._slots.append(slot)

    def disconnect(self, slot: Callable[[*Ts], object]) -> None:
        self._slots.remove(slot)

    def emit(self, *arguments: *Ts) -> None:
        for slot in list(self._slots):
            if not self._bridge._relay.closed:  # An earlier slot may have destroyed the widget.
                # This reports an exception as Tk does for any callback.
                tkinter.CallWrapper(slot, None, self._bridge._widget)(*arguments)


class Job(JobFace):
    """One call of a bridge. Its last signal is `finished` or `failed`."""

    def __init__(self, bridge: "Bridge") -> None:
        self.progress: _Signal[Progress] = _Signal(bridge)
        self.tokens: _Signal[list[Token]] = _Signal(bridge)
        self.reasoning: _Signal[str] = _Signal(bridge)
        self.text: _Signal[str] = _Signal(bridge)
        self.finished: _Signal[Any] = _Signal(bridge)
        self.failed: _Signal[Exception] = _Signal(bridge)

    def _failure_is_heard(self) -> bool:
        return bool(self.failed._slots)


class Bridge(BridgeFace[Job]):
    """Makes a client's calls without blocking, until `widget` is destroyed."""

    def __init__(self, widget: tkinter.Misc, client: Client) -> None:
        self.worker_lost: _Signal[()] = _Signal(self)
        self.worker_back: _Signal[()] = _Signal(self)
        self._widget = widget
        _interpreters.add(widget.tk)
        self._timer = ""
        self._tick = widget.register(lambda: self._relay.tick())
        self._relay = Relay(client, partial(emit, self), self._wake_in)
        # Its own tag hears nothing of the widget's children, and the app's `bind` cannot undo it.
        tag = f"stoker{id(self)}"
        widget.bindtags((tag, *widget.bindtags()))
        widget.tk.call("bind", tag, "<Destroy>", widget.register(self._close))

    def _new_job(self) -> Job:
        return Job(self)

    def _wake_in(self, milliseconds: int) -> None:
        self._widget.tk.call("after", "cancel", self._timer)
        self._timer = self._widget.tk.call("after", milliseconds, self._tick)

    def _close(self) -> None:
        self._widget.tk.call("after", "cancel", self._timer)
        self._relay.close()
