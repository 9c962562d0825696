"""Runs the gateway on uvicorn, with limits on connections and a graceful shutdown."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from http import HTTPStatus
from types import FrameType

import anyio
import msgspec
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.config.file import Config, HttpConfig
from stoker.core.logs import log
from stoker.gateway import openai
from stoker.gateway.access import ApiKeys
from stoker.gateway.adapter import HttpError
from stoker.gateway.app import build_app
from stoker.gateway.listener import BACKLOG, is_exposed
from stoker.gateway.worker_upstream import WorkerUpstream
from stoker_protocol.errors import WorkerUnavailableError
from stoker_protocol.service import SystemdNotifier

_MAX_OPEN_FILES = 10_240  # The highest limit that every version of macOS allows.
_MAX_IDLE_CONNECTIONS = 4096
_MAX_HEADER_BYTES = 64 * 2**10
_MAX_PIPELINED = 128
_PARSE_SLICE_BYTES = 8 * 2**10
_FINAL_FLUSH_SECONDS = 0.5  # At shutdown, the time that open responses get to send their error.
# While a thread parses a large body, the event loop waits this long for the GIL after each
# system call. Python's default is 5 ms.
_GIL_SWITCH_INTERVAL = 0.0005


class GatewayServer(uvicorn.Server):
    """The gateway's HTTP server, which lets open responses finish when it is told to stop."""

    def __init__(
        self,
        listener: socket.socket,
        config: Config,
        upstream: WorkerUpstream,
        notifier: SystemdNotifier,
        on_tick: Callable[[], object],
    ) -> None:
        """uvicorn calls `on_tick` on the event loop, ten times a second."""
        self._listener, self._http, self._connection = listener, config.http, upstream.connection
        self._notifier, self._on_tick = notifier, on_tick
        self.skip_drain = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._keys = ApiKeys(config.http.keys)
        app = build_app(upstream, config, self._keys, exposed=is_exposed(listener.getsockname()[0]))
        super().__init__(uvicorn_config(app, config.http))

    def reload_keys(self, config: Config) -> None:
        self._keys.replace(config.http.keys)

    def serve_until_stopped(self, announce: Callable[[str], object]) -> None:
        """Return after SIGTERM or SIGINT, or when the connection to the worker has been shut."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        host, port = self._listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        announce(f"Serving {'https' if self._http.tls_cert else 'http'}://{host}:{port}/v1")
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
        self.run([self._listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts a drain, and the second ends it."""
        if self.should_exit and self._loop:
            self._loop.call_soon_threadsafe(self.skip_drain.set)
        elif self.should_exit:
            self.skip_drain.set()
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        self._on_tick()
        return await super().on_tick(counter) or self._connection.ended

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._notifier.stopping()
        self._loop = asyncio.get_running_loop()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._end_drain_at_deadline)
            await super().shutdown(sockets)
            tasks.cancel_scope.cancel()
        self._loop = None

    async def _end_drain_at_deadline(self) -> None:
        with anyio.move_on_after(self._http.drain_seconds):
            await self.skip_drain.wait()
        error = WorkerUnavailableError("The gateway is shutting down")
        await anyio.to_thread.run_sync(self._connection.shut_down, error)
        await anyio.sleep(_FINAL_FLUSH_SECONDS)
        for stalled in list(self.server_state.connections):
            stalled.transport.abort()


class LimitedHttpProtocol(HttpToolsProtocol):
    """An HTTP/1.1 connection with the limits that uvicorn lacks: on headers and on idleness."""

    read_timeout: float
    max_idle: int
    idle: dict["LimitedHttpProtocol", None]
    """The server's connections that have no request in progress, oldest first."""

    _timer: asyncio.TimerHandle | None = None
    _header_bytes = 0
    _reading_headers = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._enter_idle()
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_idle()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser buffers headers without limit, so check the limits after each small slice."""
        for start in range(0, len(data), _PARSE_SLICE_BYTES):
            piece = data[start : start + _PARSE_SLICE_BYTES]
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes > _MAX_HEADER_BYTES:
                message = f"The request's headers are longer than {_MAX_HEADER_BYTES} bytes"
                self._close(HttpError(431, message, "headers_too_large"))
            elif len(self.pipeline) > _MAX_PIPELINED:
                message = f"More than {_MAX_PIPELINED} requests are pipelined"
                self._close(HttpError(429, message, "rate_limit_exceeded"))
            if self.transport.is_closing():
                return
        if self in self.idle:  # The data is part of a header, or of a body that was refused.
            self._start_timer()

    def on_message_begin(self) -> None:
        self._reading_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._reading_headers, self._header_bytes = False, 0
        self._leave_idle()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._enter_idle()
            if self._reading_headers:
                self._start_timer()
        super().on_response_complete()

    def _enter_idle(self) -> None:
        """Past the limit, close the oldest idle connection to keep file descriptors free."""
        self.idle[self] = None
        if len(self.idle) > self.max_idle:
            next(iter(self.idle))._close()

    def _leave_idle(self) -> None:
        self.idle.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.read_timeout, self._time_out)

    def _time_out(self) -> None:
        message = (
            f"The request's headers did not arrive in {self.read_timeout:g} s"
            " (http.read_timeout_seconds)"
        )
        self._close(HttpError(408, message, "request_timeout") if self._reading_headers else None)

    def _close(self, error: HttpError | None = None) -> None:
        if error:
            log.info("Closed a connection from %s: %s", self.client, error.message)
        if error and self in self.idle:  # Otherwise another response is being written.
            body = msgspec.json.encode(openai.error_body(error))  # No API has been chosen yet.
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                "content-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self._leave_idle()
        self.transport.close()


def uvicorn_config(app: ASGIApp, http: HttpConfig) -> uvicorn.Config:
    class ConfiguredProtocol(LimitedHttpProtocol):
        """Holds this server's limits, because uvicorn takes a protocol as a class."""

        read_timeout = http.read_timeout_seconds
        max_idle = min(_raise_file_limit() // 2, _MAX_IDLE_CONNECTIONS)
        idle = {}

    return uvicorn.Config(
        app,
        http=ConfiguredProtocol,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        backlog=BACKLOG,
        ssl_certfile=http.tls_cert,
        ssl_keyfile=http.tls_key,
        # Longer than clients keep an idle connection, so that none reuses one as it closes.
        timeout_keep_alive=75,
    )


def _raise_file_limit() -> int:
    """Raise and return the limit on open files. A shell's usual limit is below `max_queue`."""
    if sys.platform == "win32":
        return _MAX_OPEN_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (wanted := min(hard, _MAX_OPEN_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
    return max(soft, wanted)
