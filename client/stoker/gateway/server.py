"""Runs the gateway on uvicorn, and lets open answers finish at the end."""

import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import anyio
import uvicorn
from starlette.types import ASGIApp

from stoker.config import Config, Http
from stoker.gateway.app import build_app
from stoker.gateway.guards import ApiKeys
from stoker.gateway.http_protocol import limited_protocol
from stoker.gateway.one_worker import OneWorker
from stoker.gateway.port import BACKLOG, is_exposed, raise_file_limit
from stoker_protocol.errors import WorkerUnavailableError
from stoker_protocol.service import Notifier

_SECONDS_FOR_LAST_WORDS = 0.5
_MAX_IDLE_CONNECTIONS = 4096
# While a thread parses a large body, the event loop waits this long for the GIL after each
# system call. Python's default is 5 ms.
_SWITCH_INTERVAL = 0.0005


def server_config(app: ASGIApp, http: Http) -> uvicorn.Config:
    max_idle = min(raise_file_limit() // 2, _MAX_IDLE_CONNECTIONS)
    return uvicorn.Config(
        app,
        http=limited_protocol(http.read_timeout_seconds, max_idle),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        backlog=BACKLOG,
        ssl_certfile=http.tls_cert,
        ssl_keyfile=http.tls_key,
        # Longer than a client's pool keeps a connection, or it would reuse a closing one.
        timeout_keep_alive=75,
    )


class Gateway(uvicorn.Server):
    def __init__(
        self,
        port: socket.socket,
        config: Config,
        upstream: OneWorker,
        notifier: Notifier,
        tick: Callable[[], object],
    ) -> None:
        """`tick` is called ten times a second while it serves."""
        self._notifier, self._tick = notifier, tick
        self._port = port
        self._http = config.http
        self._connection = upstream.connection
        self._hurry = False
        self._keys = ApiKeys(config.http.keys)
        app = build_app(upstream, config, self._keys, exposed=is_exposed(port.getsockname()[0]))
        super().__init__(server_config(app, config.http))

    def adopt_keys(self, config: Config) -> None:
        self._keys.replace(config.http.keys)

    def serve_all(self, say: Callable[[str], object]) -> None:
        """Return after SIGTERM or SIGINT, or once the connection has ended."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        host, port = self._port.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        scheme = "https" if self._http.tls_cert else "http"
        say(f"Serving {scheme}://{host}:{port}/v1")
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self.run([self._port])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurry, self.should_exit = self.should_exit, True

    async def on_tick(self, counter: int) -> bool:
        self._tick()
        return await super().on_tick(counter) or self._connection.ended

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._notifier.stopping()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_the_deadline)
            await super().shutdown(sockets)
            tasks.cancel_scope.cancel()

    async def _keep_the_deadline(self) -> None:
        deadline = anyio.current_time() + self._http.drain_seconds
        while anyio.current_time() < deadline and not self._hurry:  # noqa: ASYNC110
            await anyio.sleep(0.05)
        ending = WorkerUnavailableError("The gateway is shutting down")
        await anyio.to_thread.run_sync(self._connection.shut, ending)
        await anyio.sleep(_SECONDS_FOR_LAST_WORDS)
        for stalled in list(self.server_state.connections):
            stalled.transport.abort()
