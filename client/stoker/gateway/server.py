"""Runs the gateway on uvicorn, and lets open answers finish at the end."""

import signal
import socket
import sys
from types import FrameType

import anyio
import uvicorn

from stoker.config import Config
from stoker.core.connection import Connection
from stoker.gateway.app import build_app
from stoker.gateway.port import BACKLOG, is_exposed
from stoker_protocol.errors import WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry

_SECONDS_FOR_LAST_WORDS = 0.5


class Gateway(uvicorn.Server):
    def __init__(
        self,
        port: socket.socket,
        config: Config,
        connection: Connection,
        models: list[CatalogueEntry],
    ) -> None:
        self._port = port
        self._http = http = config.http
        self._connection = connection
        self._hurry = False
        super().__init__(
            uvicorn.Config(
                build_app(connection, config, models, exposed=is_exposed(port.getsockname()[0])),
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
        )

    def serve_all(self) -> None:
        """Return after SIGTERM or SIGINT, or once the connection has ended."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        host, port = self._port.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        scheme = "https" if self._http.tls_cert else "http"
        print(f"Serving {scheme}://{host}:{port}/v1", file=sys.stderr)
        self.run([self._port])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurry, self.should_exit = self.should_exit, True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._connection.ended

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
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
