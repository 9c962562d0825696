"""One DEALER socket, for one connection to one worker. It belongs to the I/O thread."""

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import msgspec
import zmq

from stoker.core.call import new_id
from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import ADDRESS_SCHEME, Address


class Break(Enum):
    DROPPED = auto()
    KEY_REFUSED = auto()
    WRONG_SECURITY = auto()
    NO_HANDSHAKE = auto()


_BREAKS = {
    zmq.EVENT_DISCONNECTED: Break.DROPPED,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: Break.KEY_REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: Break.WRONG_SECURITY,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: Break.NO_HANDSHAKE,
}


def look_up(address: Address) -> Address | None:
    """Follow an endpoint that names an address file. Each new worker writes its own."""
    if not address.endpoint.startswith(ADDRESS_SCHEME):
        return address
    try:
        written = Path(address.endpoint.removeprefix(ADDRESS_SCHEME)).read_bytes()
        return msgspec.json.decode(written, type=Address)
    except (OSError, msgspec.DecodeError):
        return None


class Link:
    def __init__(self, context: zmq.SyncContext, address: Address) -> None:
        self.address = address
        self._socket = socket = context.socket(zmq.DEALER)
        socket.linger = 0
        socket.sndhwm = 0  # What waits here is bounded by the app's own open calls.
        socket.reconnect_ivl = 20
        socket.reconnect_ivl_max = 100
        socket.ipv6 = "://[" in address.endpoint
        if address.server_key and address.secret_key:
            socket.curve_serverkey = address.server_key.encode()
            socket.curve_secretkey = address.secret_key.encode()
            socket.curve_publickey = zmq.curve_public(address.secret_key.encode())
        self._monitor = socket.get_monitor_socket(sum(_BREAKS), f"inproc://{new_id()}")
        self.sockets = (socket, self._monitor)
        try:
            socket.connect(address.endpoint)
        except zmq.ZMQError as cause:
            self.close()
            raise ConfigError(
                f"Cannot connect to {address.endpoint}: {zmq.strerror(cause.errno or 0)}."
                " An endpoint is ipc://PATH or tcp://HOST:PORT."
            ) from None

    def send(self, frame: bytes) -> None:
        with suppress(zmq.Again):  # It has failed for good, which `broken` is about to say.
            self._socket.send(frame, zmq.NOBLOCK)

    def receive(self) -> Iterator[bytes]:
        while _readable(self._socket):
            yield self._socket.recv()

    def broken(self) -> Break | None:
        if not _readable(self._monitor):
            return None
        event, _ = self._monitor.recv_multipart()
        return _BREAKS[zmq.Event(memoryview(event)[:2].cast("H")[0])]

    def close(self, linger_ms: int = 0) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms)


def _readable(socket: zmq.SyncSocket) -> bool:
    return bool(zmq.zmq_poll([(socket, zmq.POLLIN)], 0))
