"""Runs a client's calls in the background, and reports them as Qt signals. See docs/gui.md."""

from functools import partial
from typing import TYPE_CHECKING

try:
    from PySide6.QtCore import QMetaMethod, QObject, Qt, QTimer, Signal
except ModuleNotFoundError as cause:
    message = "stoker.qt needs PySide6. Install it with: pip install PySide6-Essentials"
    raise ModuleNotFoundError(message, name=cause.name) from None

from stoker.api.client import Client
from stoker.gui.bridge import BaseBridge, BaseJob, EventPump, T, emit
from stoker.gui.tasks import Event

__all__ = ["Bridge", "Job"]


if TYPE_CHECKING:
    Job = BaseJob
else:

    class Job(QObject, BaseJob[T]):
        """One call of a bridge. Its last signal is `finished` or `failed`."""

        progress = Signal(object)
        tokens = Signal(object)
        reasoning = Signal(str)
        text = Signal(str)
        partial = Signal(object)
        finished = Signal(object)
        failed = Signal(object)

        def _has_failure_slot(self) -> bool:
            return self.isSignalConnected(QMetaMethod.fromSignal(self.failed))

        def _emit_final(self, event: Event) -> None:
            self.deleteLater()
            super()._emit_final(event)


class Bridge(QObject, BaseBridge):
    """Runs a client's calls without blocking the UI thread, until `parent` is destroyed."""

    _job_class = Job
    if not TYPE_CHECKING:  # `BaseBridge` declares each signal's arguments.
        state_changed = Signal(object)
        worker_lost = Signal()
        worker_back = Signal()

    def __init__(self, parent: QObject, client: Client) -> None:
        super().__init__(parent)
        timer = QTimer(self, singleShot=True, timerType=Qt.TimerType.PreciseTimer)
        self._pump = pump = EventPump(client, partial(emit, self), timer.start)
        timer.timeout.connect(pump.tick)
        # PySide holds a bound method weakly. The lambda keeps the pump alive until it is closed.
        self.destroyed.connect(lambda: pump.close())
