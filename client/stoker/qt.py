"""A client's calls as Qt signals, on the UI thread. docs/gui.md is the manual."""

from functools import partial

try:
    from PySide6.QtCore import QMetaMethod, QObject, Qt, QTimer, Signal
except ModuleNotFoundError as cause:
    message = "stoker.qt needs PySide6. Install it with: pip install PySide6-Essentials"
    raise ModuleNotFoundError(message, name=cause.name) from None

from stoker.api.client import Client
from stoker.gui.bridge import BridgeFace, JobFace, Relay, emit
from stoker.gui.tasks import Event

__all__ = ["Bridge", "Job"]


class Job(QObject, JobFace):
    """One call of a bridge. Its last signal is `finished` or `failed`."""

    progress = Signal(object)
    tokens = Signal(object)
    reasoning = Signal(str)
    text = Signal(str)
    finished = Signal(object)
    failed = Signal(object)

    def _failure_is_heard(self) -> bool:
        return self.isSignalConnected(QMetaMethod.fromSignal(self.failed))

    def _end(self, event: Event) -> None:
        self.deleteLater()
        super()._end(event)


class Bridge(QObject, BridgeFace[Job]):
    """Makes a client's calls without blocking, until `parent` is destroyed."""

    worker_lost = Signal()
    worker_back = Signal()

    def __init__(self, parent: QObject, client: Client) -> None:
        super().__init__(parent)
        timer = QTimer(self, singleShot=True, timerType=Qt.TimerType.PreciseTimer)
        self._relay = relay = Relay(client, partial(emit, self), timer.start)
        timer.timeout.connect(relay.tick)
        # PySide holds a method weakly, and the relay must outlive this object to be closed.
        self.destroyed.connect(lambda: relay.close())

    def _new_job(self) -> Job:
        return Job(self)
