"""Runs a client's calls in the background, and reports them on Tk's thread. See docs/gui.md."""

import tkinter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVarTuple

from stoker.api.client import Client
from stoker.gui.bridge import BaseBridge, BaseJob, EventPump, T, emit

__all__ = ["Bridge", "Job"]

Ts = TypeVarTuple("Ts")

_interpreters: set[object] = set()
"""Keeps Tcl interpreters alive: Tcl aborts if the garbage collector frees one on another thread."""


class _Signal(Generic[*Ts]):
    """A minimal equivalent of a Qt signal, since Tk has none."""

    def __init__(self, bridge: "Bridge") -> None:
        self._bridge = bridge
        self._slots: list[Callable[[*Ts], object]] = []

    def connect(self, slot: Callable[[*Ts], object]) -> None:
        self._slots.append(slot)

    def disconnect(self, slot: Callable[[*Ts], object]) -> None:
        self._slots.remove(slot)

    def emit(self, *arguments: *Ts) -> None:
        for slot in list(self._slots):
            if not self._bridge._pump.closed:  # An earlier slot may have destroyed the widget.
                # `CallWrapper` reports an exception in the same way as for any Tk callback.
                tkinter.CallWrapper(slot, None, self._bridge._widget)(*arguments)


if TYPE_CHECKING:
    Job = BaseJob
else:

    class Job(BaseJob[T]):
        """One call of a bridge. Its last signal is `finished` or `failed`."""

        def __init__(self, bridge: "Bridge") -> None:
            self.progress = _Signal(bridge)
            self.tokens = _Signal(bridge)
            self.reasoning = _Signal(bridge)
            self.text = _Signal(bridge)
            self.partial = _Signal(bridge)
            self.finished = _Signal(bridge)
            self.failed = _Signal(bridge)

        def _has_failure_slot(self) -> bool:
            return bool(self.failed._slots)


class Bridge(BaseBridge):
    """Runs a client's calls without blocking the UI thread, until `widget` is destroyed."""

    _job_class = Job

    def __init__(self, widget: tkinter.Misc, client: Client) -> None:
        self.state_changed = _Signal(self)
        self.worker_lost = _Signal(self)
        self.worker_back = _Signal(self)
        self._widget = widget
        _interpreters.add(widget.tk)
        self._timer = ""
        self._tick = widget.register(lambda: self._pump.tick())
        self._pump = EventPump(client, partial(emit, self), self._set_timer)
        # A private bind tag gets no events from child widgets, and the app cannot rebind it.
        tag = f"stoker{id(self)}"
        widget.bindtags((tag, *widget.bindtags()))
        widget.tk.call("bind", tag, "<Destroy>", widget.register(self._close))

    def _set_timer(self, milliseconds: int) -> None:
        self._widget.tk.call("after", "cancel", self._timer)
        self._timer = self._widget.tk.call("after", milliseconds, self._tick)

    def _close(self) -> None:
        self._widget.tk.call("after", "cancel", self._timer)
        self._pump.close()
