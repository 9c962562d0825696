"""A request that has not been answered yet. It gets exactly one reply."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.runtime.logs import log, request_extra
from stoker_engine.server.router import Peer, Router
from stoker_protocol.codec import Encoding, throw
from stoker_protocol.errors import InternalError, StokerError
from stoker_protocol.messages import InitProgressCallback, Response, Return
from stoker_protocol.results import Progress, Stage

_DOING: dict[Stage, str] = {
    "download": "Downloading",
    "import": "Importing",
    "load": "Loading",
    "queue": "Waiting for",
    "prefill": "Reading the prompt with",
}


def progress_of(model: str, began: float, stage: Stage, completed: int, total: int) -> Progress:
    counted = (completed, total) if total and stage in ("download", "import", "prefill") else ()
    fraction = min(completed / total, 1.0) if total else 0.0
    text = f"{_DOING[stage]} {model}"
    return Progress(fraction, time.monotonic() - began, text, stage, model, *counted)


def as_stoker_error(cause: Exception) -> StokerError:
    if isinstance(cause, StokerError):
        return cause
    log.error("A request failed", exc_info=cause)
    # An exception's own text can hold the whole prompt.
    name = type(cause).__name__
    return InternalError(f"The worker failed on this request ({name}). Its log has the traceback.")


class Call:
    def __init__(
        self, router: Router, peer: Peer, frame: bytes, uuid: str, open_calls: set["Call"]
    ) -> None:
        self._router = router
        self.encoding = Encoding.of(frame)
        self._open_calls = open_calls
        self.peer = peer
        self.uuid = uuid
        self.size = len(frame)
        self.received = time.monotonic()
        open_calls.add(self)

    def reply(self, content: object) -> None:
        self.finish(Return(self.uuid, content))

    def fail(self, error: StokerError) -> None:
        log.debug("%s: %s", self.uuid, type(error).__name__, extra=request_extra(self.uuid))
        self.finish(throw(self.uuid, error))

    def finish(self, response: Response) -> None:
        if self in self._open_calls:
            self._router.send(self.peer, self.encoding.encode(response))
            self._open_calls.remove(self)

    def report(self, progress: Progress) -> None:
        self.tell(InitProgressCallback(self.uuid, progress), droppable=0 < progress.progress < 1)

    def reporter(self, model: str) -> ProgressCallback:
        return lambda *step: self.report(progress_of(model, self.received, *step))

    def tell(self, news: Response, *, droppable: bool) -> None:
        if self in self._open_calls:
            self._router.send(self.peer, self.encoding.encode(news), droppable=droppable)


class Relay(NamedTuple):
    """Stands in for a call, where a generation's answer is not itself the reply."""

    uuid: str
    size: int
    received: float
    reply: Callable[[Any], object]
    fail: Callable[[StokerError], object]
    report: Callable[[Progress], object]


Asker = Call | Relay
