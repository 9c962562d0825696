"""Limits on a connection before a request reaches the app, which uvicorn does not set."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.gateway.failures import Failure
from stoker.logs import log

MAX_HEADER_BYTES = 64 * 2**10
_MAX_PIPELINED = 128
_SLICE_BYTES = 8 * 2**10


class LimitedProtocol(HttpToolsProtocol):
    """An HTTP/1.1 connection whose request headers have a deadline and a size limit."""

    read_seconds: float
    max_idle: int
    idle: dict["LimitedProtocol", None]
    """The server's connections that have no request in progress, oldest first."""

    _timer: asyncio.TimerHandle | None = None
    _header_bytes = 0
    _reading_headers = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._become_idle()
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_idle()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser buffers headers without limit, so it is fed in slices, with checks between."""
        for start in range(0, len(data), _SLICE_BYTES):
            piece = data[start : start + _SLICE_BYTES]
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes > MAX_HEADER_BYTES:
                message = f"The request's headers are longer than {MAX_HEADER_BYTES} bytes"
                self._close(Failure(431, message, "headers_too_large"))
            elif len(self.pipeline) > _MAX_PIPELINED:
                message = f"More than {_MAX_PIPELINED} requests are pipelined"
                self._close(Failure(429, message, "rate_limit_exceeded"))
            if self.transport.is_closing():
                return
        if self in self.idle:  # This includes the rest of a body that was refused unread.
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
            self._become_idle()
            if self._reading_headers:
                self._start_timer()
        super().on_response_complete()

    def _become_idle(self) -> None:
        """Closing the oldest idle connection keeps file descriptors free for new callers."""
        self.idle[self] = None
        if len(self.idle) > self.max_idle:
            next(iter(self.idle))._close()

    def _leave_idle(self) -> None:
        self.idle.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.read_seconds, self._time_out)

    def _time_out(self) -> None:
        message = (
            f"The request's headers did not arrive in {self.read_seconds:g} s"
            " (http.read_timeout_seconds)"
        )
        self._close(Failure(408, message, "request_timeout") if self._reading_headers else None)

    def _close(self, failure: Failure | None = None) -> None:
        if failure:
            log.info("Closed a connection from %s: %s", self.client, failure.message)
        if failure and self in self.idle:  # Otherwise a response is being written.
            body = bytes(failure.response.body)
            head = (
                f"HTTP/1.1 {failure.status} {HTTPStatus(failure.status).phrase}\r\n"
                "content-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self._leave_idle()
        self.transport.close()


def limited_protocol(read_seconds: float, max_idle: int) -> type[LimitedProtocol]:
    """uvicorn takes a protocol as a class, so one server's settings go in a subclass."""
    settings = {"read_seconds": read_seconds, "max_idle": max_idle, "idle": {}}
    return type(LimitedProtocol.__name__, (LimitedProtocol,), settings)
