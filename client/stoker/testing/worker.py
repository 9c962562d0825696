"""The scripted worker: what a test calls, and the thread that serves its socket."""

import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import zmq

from stoker.core.channels import CommandQueue
from stoker.core.logs import log
from stoker.testing.handlers import LIMITS, Handlers
from stoker.testing.models import (
    DEFAULT_CAPABILITIES,
    DEFAULT_CONTEXT_SIZE,
    DEFAULT_SIZE,
    ScriptedModel,
)
from stoker.testing.script import AnswerStep, Script, ScriptedCrashError, Step, Work, check_steps
from stoker_protocol import messages as m
from stoker_protocol.codec import BadFrameError, Encoding, decode_request, throw, validate
from stoker_protocol.errors import AbortedError, InternalError, StokerError
from stoker_protocol.options import ModelType, Positive
from stoker_protocol.results import Capability, HeartbeatInfo

# A `threading.Event` cannot wake a poll, so a request that waits is run again this often.
_WAITING_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.002, 60.0
_LINGER_MS = 200


class ScriptedWorker:
    """A worker on a thread of this process, whose answers a test writes. See docs/testing.md."""

    def __init__(self) -> None:
        self._handlers = Handlers()
        self._server = _Server(self._handlers)
        self.endpoint = self._server.endpoint
        """The argument for `stoker.connect`."""

    def answer(self, *steps: AnswerStep) -> None:
        """Queue the answer to one chat or text completion. Answers are given in order."""
        self._handlers.scripts.append(check_steps(steps, AnswerStep))

    def add_model(
        self,
        name: str,
        *,
        model_type: ModelType = "LLM",
        capabilities: Iterable[Capability] | None = None,
        context_size: int = DEFAULT_CONTEXT_SIZE,
        size: int = DEFAULT_SIZE,
        quantizations: Iterable[str] = (),
        load_error: str | None = None,
        download: Iterable[Step] | None = None,
        load: Iterable[Step] = (),
    ) -> None:
        """Give a model its facts, and the steps of its first download and load.

        With `download`, the model is not yet stored. With `load_error`, it can never be loaded.
        """
        defaults = DEFAULT_CAPABILITIES[validate(model_type, ModelType)]  # type: ignore[arg-type]
        given = defaults if capabilities is None else list(capabilities)
        self._handlers.models[name] = ScriptedModel(
            name=name,
            declared_type=model_type,
            capabilities=validate(given, list[Capability]),
            context_size=validate(context_size, Positive),
            size=validate(size, int),
            quantizations=list(quantizations),
            load_error=load_error,
            download=Script(check_steps(download or (), Step)),
            load=Script(check_steps(load, Step)),
            stored=download is None,
        )

    @property
    def requests(self) -> list[dict[str, Any]]:
        """The body of each chat or text completion so far, without fields left at their default."""
        return list(self._handlers.requests.values())

    def crash(self) -> None:
        """Do now what the step `Crash()` does."""
        self._server.crash()

    def close(self) -> None:
        """Stop for good. Clients wait for another worker until their `timeout`."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(eq=False)
class _PendingRequest:
    """A request that has no final reply yet."""

    peer: bytes
    encoding: Encoding
    client: str
    uuid: str
    work: Work[object]


class _Server:
    """Owns the ROUTER socket, and runs every request's handler in turn on one thread."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        # Each ROUTER listens on a copy of this socket, so that a crash does not give up the port.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._router = self._bind()
        self._pending: list[_PendingRequest] = []
        self._commands = CommandQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="stoker-scripted", daemon=True)
        self._thread.start()

    def crash(self) -> None:
        if self._closed:
            raise RuntimeError("The scripted worker is closed")
        self._commands.post(self._restart)
        self._commands.post((restarted := threading.Event()).set)
        restarted.wait()

    def close(self) -> None:
        self._closed = True
        self._commands.post(lambda: None)  # Wake the thread.
        self._thread.join()

    # The methods below run on the server's thread.

    def _bind(self) -> zmq.SyncSocket:
        router = zmq.Context().socket(zmq.ROUTER)
        router.sndhwm, router.linger = 0, _LINGER_MS
        router.use_fd = self._listener.dup().detach()
        router.bind(self.endpoint)
        return router

    def _restart(self) -> None:
        self._router.context.destroy()
        self._pending.clear()
        self._handlers.restart()
        self._router = self._bind()

    def _run(self) -> None:
        while not self._closed:
            seconds = _WAITING_POLL_SECONDS if self._pending else _IDLE_POLL_SECONDS
            self._commands.wait([self._router], seconds)
            try:
                if self._router.poll(0):
                    peer, *frames = self._router.recv_multipart()
                    self._accept(peer, frames[-1])
                for request in [*self._pending]:
                    self._advance(request)
            except ScriptedCrashError:
                self._restart()
            while command := self._commands.take():
                command()
        self._router.context.destroy()
        self._listener.close()
        self._commands.close()

    def _accept(self, peer: bytes, frame: bytes) -> None:
        try:
            message = decode_request(frame, LIMITS)
        except BadFrameError as bad:
            self._router.send_multipart([peer, bad.reply])
            return
        client = message.client_id or peer.hex()
        if isinstance(message, m.InterruptGenerate | m.CloseClient):
            params = message.content if isinstance(message, m.InterruptGenerate) else None
            self._interrupt(client, params.stream_id if params else None)
        work = self._handlers.handle(client, message)
        self._pending.append(_PendingRequest(peer, Encoding.of(frame), client, message.uuid, work))

    def _interrupt(self, client: str, uuid: str | None) -> None:
        for request in [*self._pending]:
            if request.client == client and uuid in (None, request.uuid):
                self._advance(request, AbortedError("The request was interrupted"))

    def _advance(self, request: _PendingRequest, error: StokerError | None = None) -> None:
        """Run a handler until it waits or ends. `error` is raised where the handler is waiting."""
        reply: m.Response
        try:
            progress = request.work.throw(error) if error else next(request.work)
            while progress:
                self._send(request, m.InitProgressCallback(request.uuid, progress))
                progress = next(request.work)
            return
        except StopIteration as ended:
            kind = m.Heartbeat if isinstance(ended.value, HeartbeatInfo) else m.Return
            reply = kind(request.uuid, ended.value)
        except StokerError as thrown:
            reply = throw(request.uuid, thrown)
        except ScriptedCrashError:
            raise
        except Exception as cause:
            log.exception("The scripted worker failed")
            reply = throw(request.uuid, InternalError(f"The scripted worker failed: {cause!r}"))
        self._pending.remove(request)
        self._send(request, reply)

    def _send(self, request: _PendingRequest, reply: m.Response) -> None:
        try:
            frame = request.encoding.encode(reply)
        except (TypeError, ValueError) as cause:
            error = InternalError(f"The script holds what cannot be sent: {cause}")
            frame = request.encoding.encode(throw(request.uuid, error))
        self._router.send_multipart([request.peer, frame])
