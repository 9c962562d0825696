"""A request that is waiting for its one reply, and the detection of repeated requests."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.runtime.logs import log, request_extra
from stoker_engine.server.router import Peer, Router
from stoker_protocol import messages as m
from stoker_protocol.codec import Encoding, throw
from stoker_protocol.errors import AbortedError, InternalError, PluginError, StokerError
from stoker_protocol.results import Progress, Stage

_MAX_WAITING_REPEATS = 4  # Each gets a copy of the reply, which may be large.
_MAX_STORED_REPLIES, _MAX_STORED_BYTES = 1024, 2**20

_STAGE_TEXTS: dict[Stage, str] = {
    "download": "Downloading",
    "import": "Importing",
    "load": "Loading",
    "queue": "Waiting for",
    "prefill": "Reading the prompt with",
}


def build_progress(model: str, began: float, stage: Stage, completed: int, total: int) -> Progress:
    counts = (completed, total) if total and stage in ("download", "import", "prefill") else ()
    fraction = min(completed / total, 1.0) if total else 0.0
    text = f"{_STAGE_TEXTS[stage]} {model}"
    return Progress(fraction, time.monotonic() - began, text, stage, model, *counts)


def as_stoker_error(cause: Exception) -> StokerError:
    if isinstance(cause, StokerError):
        return cause
    log.error("A request failed", exc_info=cause)
    # The exception's own text is left out, because it can contain the whole prompt.
    name = type(cause).__name__
    return InternalError(f"The worker failed on this request ({name}). Its log has the traceback.")


class PendingRequest:
    """A received request. It gets exactly one reply: any later `reply` or `fail` is ignored."""

    def __init__(
        self,
        router: Router,
        peer: Peer,
        frame: bytes,
        message: m.WorkerRequest,
        unanswered: set["PendingRequest"],
    ) -> None:
        """It stays in its client's `unanswered` set until the reply is sent."""
        self._router, self._unanswered = router, unanswered
        self.message, self.uuid = message, message.uuid
        self.encoding, self.size = Encoding.of(frame), len(frame)
        self.received = time.monotonic()
        self.peers = [peer]
        """The connections that wait for the reply: the sender's, and one for each repeat."""
        self.reply_frame: bytes | None = None
        self.error: StokerError | None = None
        self.on_answered: list[Callable[[], object]] = []
        unanswered.add(self)

    @property
    def answered(self) -> bool:
        return self.reply_frame is not None

    def reply(self, content: object) -> None:
        self.respond(m.Return(self.uuid, content))

    def fail(self, error: StokerError) -> None:
        if not self.answered:
            log.debug("%s: %s", self.uuid, type(error).__name__, extra=request_extra(self.uuid))
            self.error = error
            self.respond(throw(self.uuid, error))

    def respond(self, response: m.Response) -> None:
        if not self.answered:
            self.send_reply_frame(self.encoding.encode(response))

    def send_reply_frame(self, frame: bytes) -> None:
        self.reply_frame = frame
        self._unanswered.remove(self)
        for peer in self.peers:
            self._router.send(peer, frame)
        while self.on_answered:
            self.on_answered.pop(0)()

    def notify(self, notification: m.Response, *, droppable: bool) -> None:
        """Send progress to the latest connection. A slow reader may miss a `droppable` one."""
        if not self.answered:
            frame = self.encoding.encode(notification)
            self._router.send(self.peers[-1], frame, droppable=droppable)

    def send_progress(self, progress: Progress) -> None:
        notification = m.InitProgressCallback(self.uuid, progress)
        self.notify(notification, droppable=0 < progress.progress < 1)

    def progress_callback(self, model: str) -> ProgressCallback:
        return lambda *step: self.send_progress(build_progress(model, self.received, *step))

    def absorb(self, repeat: "PendingRequest") -> None:
        """Let a repeat of this request share its reply."""
        self._unanswered.remove(repeat)
        self.peers += repeat.peers
        if len(self.peers) > _MAX_WAITING_REPEATS:
            error = AbortedError("A later repeat of this request gets its reply")
            self._router.send(self.peers.pop(0), self.encoding.encode(throw(self.uuid, error)))


class _StoredReply(NamedTuple):
    """The reply to a request that must not run twice."""

    message: m.WorkerRequest
    encoding: Encoding
    frame: bytes
    size: int


class RequestDeduplicator:
    """Runs each of one client's requests once, however often the client sends it.

    After a lost connection, a client sends every unanswered request again under the same uuid.
    A different message under an old uuid is a new request.
    """

    def __init__(self) -> None:
        self._running: dict[str, PendingRequest] = {}
        self._replies: dict[str, _StoredReply] = {}
        self._stored_bytes = 0

    def answer_repeat(self, request: PendingRequest) -> bool:
        """If this request is a repeat, give it the original's reply and return True."""
        identity = (request.encoding, request.message)
        running, stored = self._running.get(request.uuid), self._replies.get(request.uuid)
        if running and (running.encoding, running.message) == identity:
            running.absorb(request)
        elif stored and (stored.encoding, stored.message) == identity:
            request.send_reply_frame(stored.frame)
        else:
            return False
        return True

    def track(self, request: PendingRequest, *, store_reply: bool) -> None:
        """Without `store_reply`, a repeat that arrives after the reply runs again."""
        self._drop_reply(request.uuid)
        self._running[request.uuid] = request
        request.on_answered.append(partial(self._on_answered, request, store_reply))

    def _on_answered(self, request: PendingRequest, store_reply: bool) -> None:
        if self._running.get(request.uuid) is not request:
            return
        del self._running[request.uuid]
        has_run = request.error is None or isinstance(request.error, PluginError)
        if store_reply and has_run and (frame := request.reply_frame):
            size = request.size + len(frame)
            while self._replies and (
                len(self._replies) >= _MAX_STORED_REPLIES
                or self._stored_bytes + size > _MAX_STORED_BYTES
            ):
                self._drop_reply(next(iter(self._replies)))
            stored = _StoredReply(request.message, request.encoding, frame, size)
            self._replies[request.uuid] = stored
            self._stored_bytes += size

    def _drop_reply(self, uuid: str) -> None:
        if stored := self._replies.pop(uuid, None):
            self._stored_bytes -= stored.size
