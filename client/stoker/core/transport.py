"""Keeps in touch with one of a list of addresses: shakes hands, pings, and reconnects or moves on.

It belongs to the I/O thread.

One DEALER socket, for one connection to one worker. It belongs to the I/O thread.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

import msgspec
import zmq

from stoker.core.call import new_id
from stoker.core.logs import log
from stoker_protocol.codec import decode_response, encode_request, too_large
from stoker_protocol.errors import (
    AccessDeniedError,
    ConfigError,
    StokerError,
    WorkerUnavailableError,
    error_named,
)
from stoker_protocol.messages import (
    CloseClient,
    Heartbeat,
    KeepAlive,
    KeepAliveParams,
    Request,
    Throw,
    WorkerResponse,
)
from stoker_protocol.results import PROTOCOL_VERSION, HeartbeatInfo
from stoker_protocol.settings import ADDRESS_SCHEME, Address


class DisconnectReason(Enum):
    DROPPED = auto()
    KEY_REFUSED = auto()
    WRONG_SECURITY = auto()
    NO_HANDSHAKE = auto()


_BREAKS = {
    zmq.EVENT_DISCONNECTED: DisconnectReason.DROPPED,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: DisconnectReason.KEY_REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: DisconnectReason.WRONG_SECURITY,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: DisconnectReason.NO_HANDSHAKE,
}


def resolve_address(address: Address) -> Address | None:
    """Follow an endpoint that names an address file. Each new worker writes its own."""
    if not address.endpoint.startswith(ADDRESS_SCHEME):
        return address
    try:
        written = Path(address.endpoint.removeprefix(ADDRESS_SCHEME)).read_bytes()
        return msgspec.json.decode(written, type=Address)
    except (OSError, msgspec.DecodeError):
        return None


class DealerSocket:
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

    def broken(self) -> DisconnectReason | None:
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


_PING_WHEN_BUSY = 0.25
_PING_WHEN_IDLE = 2.0
_TIME_TO_ANSWER = 0.5
_LOST_AFTER = 10.0
_MOVE_ON_AFTER = 3.0  # With another address to go to, a silent worker is given less time.
_FIRST_TIME_TO_CONNECT = 0.5
_RETRY_AFTER = 0.1

_REFUSALS = {
    DisconnectReason.KEY_REFUSED: "does not allow this client's key",
    DisconnectReason.WRONG_SECURITY: (
        "and this client disagree on whether to use `key` and `server_key`"
    ),
}


class TransportListener(Protocol):
    def on_online(self, *, new_worker: bool, stopped: bool) -> None: ...
    def on_offline(self, *, drained: bool) -> None: ...
    def on_refused(self, error: StokerError) -> None: ...
    def on_response(self, response: WorkerResponse) -> None: ...


class Transport:
    def __init__(self, addresses: list[Address], listener: TransportListener) -> None:
        self._addresses = deque(addresses)
        """The first is in use."""
        self._tried = 0
        """Addresses that have been left since a worker last took work."""
        self._refusing: set[Address] = set()
        self._draining = False
        self._listener = listener
        self._context = zmq.Context()
        self._client_id = new_id()
        self._link: DealerSocket | None = None
        self._ping: str | None = None
        self._silent = 0.0
        self._pinged_at = 0.0
        self._last_break: DisconnectReason | None = None
        self._pulse: HeartbeatInfo | None = None
        self.online = False
        try:
            for address in addresses[1:]:  # A malformed one should not wait for a failover to show.
                if found := resolve_address(address):
                    DealerSocket(self._context, found).close()
            self._dial()
        except StokerError:
            self._context.term()
            raise

    @property
    def _address(self) -> Address:
        return self._addresses[0]

    @property
    def sockets(self) -> tuple[zmq.SyncSocket, ...]:
        return self._link.sockets if self._link else ()

    @property
    def responsive(self) -> bool:
        return self.online and (
            self._ping is None or self._silent < self._pinged_at + _TIME_TO_ANSWER
        )

    def absence(self, seconds: float) -> WorkerUnavailableError:
        endpoints = " or ".join(sorted(each.endpoint for each in self._addresses))
        message = f"No worker has answered at {endpoints} for {seconds:g} s"
        if self._last_break is DisconnectReason.NO_HANDSHAKE:
            message += ". Something listens there, but ends the handshake: check the keys"
        return WorkerUnavailableError(message, endpoint=self._address.endpoint)

    def send(self, request: Request) -> None:
        assert self._link
        request.client_id = request.client_id or self._client_id
        frame = encode_request(request)
        if self._pulse and len(frame) > self._pulse.max_frame_bytes:
            raise too_large(len(frame), self._pulse.max_frame_bytes)
        self._link.send(frame)

    def receive(self) -> None:
        if (link := self._link) is None:
            return
        # A worker's last words arrive before the break does, and must be read before it counts.
        broken = link.broken()
        for frame in link.receive():
            self._silent = 0.0
            try:
                self._handle(decode_response(frame))
            except msgspec.DecodeError as cause:
                log.warning("Skipped a reply that cannot be read: %s", cause)
            if link is not self._link:
                return
        if broken:
            self._last_break = broken
            if broken in _REFUSALS and link.address == self._address:
                message = f"The worker at {self._address.endpoint} {_REFUSALS[broken]}"
                return self._refuse(AccessDeniedError(message))
            self._hang_up()

    def age(self, seconds: float, *, busy: bool) -> None:
        self._silent += seconds
        if self._link is None:
            if self._silent >= _RETRY_AFTER:
                self._dial()
        elif self._silent > self._patience:
            self._hang_up()
        elif not self.online:
            if resolve_address(self._address) != self._link.address:
                self._dial()
        elif self._pulse and self._ping is None:
            interval = _PING_WHEN_BUSY if busy else _PING_WHEN_IDLE
            if self._silent >= min(interval, self._pulse.lease_seconds / 4):
                self._send_ping()

    def may_have_lapsed(self, away_seconds: float) -> bool:
        return self.online and bool(self._pulse and away_seconds > self._pulse.lease_seconds / 2)

    def close(self) -> None:
        if self._link:
            if self.online:
                self.send(CloseClient(uuid=new_id()))
            self._link.close(linger_ms=200 if self.online else 0)
        self._link, self.online = None, False
        self._context.term()

    @property
    def _patience(self) -> float:
        if len(self._addresses) == 1:
            return _LOST_AFTER
        if self.online:
            return _MOVE_ON_AFTER + self._pinged_at
        # Each round of the list waits longer, for a worker that is far away.
        return min(
            _FIRST_TIME_TO_CONNECT * (1 + self._tried // len(self._addresses)), _MOVE_ON_AFTER
        )

    def _dial(self) -> None:
        if self._link:
            self._link.close()
        self._link, self._silent = None, 0.0
        if address := resolve_address(self._address):
            self._link = DealerSocket(self._context, address)
            self._send_ping()
        else:
            self._addresses.rotate(-1)

    def _hang_up(self) -> None:
        """The socket is discarded, or what waits in it would reach the next worker."""
        assert self._link
        self._link.close()
        self._link, self._silent = None, 0.0
        self._addresses.rotate(-1)
        self._tried += 1
        drained, self._draining = self._draining, False
        if self.online:
            self.online = False
            self._listener.on_offline(drained=drained)
            self._dial()

    def _send_ping(self) -> None:
        self._ping, self._pinged_at = new_id(), self._silent
        lost = self._pulse and not self.online and KeepAliveParams(self._pulse.worker_id)
        self.send(KeepAlive(lost or None, uuid=self._ping))

    def _handle(self, response: WorkerResponse) -> None:
        stopping = isinstance(response, Throw) and response.content.name == "WorkerUnavailableError"
        if stopping or (isinstance(response, Heartbeat) and response.content.draining):
            self._draining = True
            # If every worker is stopping, the open answers may as well finish on this one.
            if self._tried < len(self._addresses) > 1:
                return self._hang_up()
        if response.uuid != self._ping:
            return self._listener.on_response(response)
        self._ping = None
        if isinstance(response, Heartbeat):
            self._shake_hands(response.content)
        elif isinstance(response, Throw):
            thrown = response.content
            self._refuse(error_named(thrown.name, thrown.message, thrown.details))

    def _shake_hands(self, pulse: HeartbeatInfo) -> None:
        if pulse.protocol != PROTOCOL_VERSION:
            message = (
                f"The worker speaks version {pulse.protocol} of the protocol, and this client"
                f" version {PROTOCOL_VERSION}. Upgrade the older one."
            )
            return self._refuse(WorkerUnavailableError(message))
        new_worker = self._pulse is not None and self._pulse.worker_id != pulse.worker_id
        if self.online and new_worker:  # A proxy has kept the connection up.
            return self._hang_up()
        if not pulse.draining:
            self._tried = 0
            self._refusing.clear()
        if not self.online:
            self._pulse, self._last_break, self.online = pulse, None, True
            self._listener.on_online(new_worker=new_worker, stopped=pulse.last_worker_stopped)

    def _refuse(self, error: StokerError) -> None:
        self._refusing.add(self._address)
        self._hang_up()
        if self._refusing >= set(self._addresses):
            self._listener.on_refused(error)
