"""Runs the gateway on uvicorn: its port, TLS, and letting open answers finish at the end."""

import ipaddress
import os
import signal
import socket
import ssl
import sys
import threading
from types import FrameType

import uvicorn

from stoker.config import Config
from stoker.core.connection import Connection
from stoker.gateway.app import build_app
from stoker_protocol.errors import ConfigError, WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry

_BACKLOG = 2048


class Gateway:
    def __init__(self, config: Config) -> None:
        """Take the port now, so that a mistake is reported before any model is loaded."""
        self._config = config
        self._stopping = threading.Event()
        self._server: uvicorn.Server | None = None
        _check_tls(config.http.tls_cert, config.http.tls_key)
        family, place = _resolve(address := config.http.address or "")
        self._exposed = not ipaddress.ip_address(place[0]).is_loopback
        if self._exposed and not config.http.keys and not config.insecure:
            raise ConfigError(
                f"{address} can be reached from other machines. Set an API key with --api-key or"
                " STOKER_API_KEY, or pass --insecure."
            )
        try:
            self._socket = socket.create_server(place, family=family, backlog=_BACKLOG)
        except OSError as cause:
            raise ConfigError(
                f"Cannot listen at {address}: {os.strerror(cause.errno or 0)}"
            ) from None
        # Accepted sockets inherit this, and asyncio sets it only on those that it made itself.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self, connection: Connection, models: list[CatalogueEntry]) -> None:
        """Serve until SIGTERM, SIGINT or `stop`."""
        http = self._config.http
        ending = WorkerUnavailableError("The gateway is shutting down")

        class Server(uvicorn.Server):
            def handle_exit(self, sig: int, frame: FrameType | None) -> None:
                # A second signal means now. Either way, what is still open gets an error event.
                seconds = 0 if self.should_exit else http.drain_seconds
                deadline = threading.Timer(seconds, connection.shut, [ending])
                deadline.daemon = self.should_exit = True
                deadline.start()

        self._server = Server(
            uvicorn.Config(
                build_app(connection, self._config, models, exposed=self._exposed),
                log_config=None,
                access_log=False,
                server_header=False,
                ws="none",
                backlog=_BACKLOG,
                ssl_certfile=http.tls_cert,
                ssl_keyfile=http.tls_key,
                # Longer than a client's pool keeps a connection, or it would reuse a closing one.
                timeout_keep_alive=75,
                timeout_graceful_shutdown=int(http.drain_seconds) + 2,
            )
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._server.handle_exit)
        host, port = self._socket.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        print(f"Serving {'https' if http.tls_cert else 'http'}://{host}:{port}/v1", file=sys.stderr)
        if not self._stopping.is_set():
            self._server.run([self._socket])

    def stop(self) -> None:
        """Any thread may call this."""
        self._stopping.set()
        if self._server:
            self._server.should_exit = True


def _resolve(address: str) -> tuple[socket.AddressFamily, tuple[str, int]]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) >= 2**16 or "/" in host:
        raise ConfigError(f"Cannot listen at {address!r}: use HOST:PORT, such as 127.0.0.1:8080")
    host = "127.0.0.1" if host in ("", "localhost") else host.strip("[]")
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as cause:
        raise ConfigError(f"Cannot listen at {address}: {cause}") from None
    return family, (str(place[0]), int(port))


def _check_tls(certificate: str | None, key: str | None) -> None:
    if key and not certificate:
        raise ConfigError("A TLS key needs its certificate: pass --tls-cert")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as cause:
            raise ConfigError(f"Cannot use {certificate} and {key} for TLS: {cause}") from None
