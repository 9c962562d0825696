"""The client's ZeroMQ socket: handshake, pings, reconnection and failover, on the I/O thread."""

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
from stoker_protocol.results import PROTOCOL_VERSION, HeartbeatInfo, Suspension
from stoker_protocol.settings import ADDRESS_SCHEME, Address


class DisconnectReason(Enum):
    """Why a socket's connection ended, according to its ZeroMQ monitor."""

    DROPPED = auto()
    KEY_REFUSED = auto()
    WRONG_SECURITY = auto()
    NO_HANDSHAKE = auto()


_DISCONNECT_REASONS = {
    zmq.EVENT_DISCONNECTED: DisconnectReason.DROPPED,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: DisconnectReason.KEY_REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: DisconnectReason.WRONG_SECURITY,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: DisconnectReason.NO_HANDSHAKE,
}


def resolve_address(address: Address) -> Address | None:
    """Read the address file that an endpoint names, if any. Returns None if it is unreadable.

    Each new worker rewrites the file, so the result must not be cached.
    """
    if not address.endpoint.startswith(ADDRESS_SCHEME):
        return address
    try:
        written = Path(address.endpoint.removeprefix(ADDRESS_SCHEME)).read_bytes()
        return msgspec.json.decode(written, type=Address)
    except (OSError, msgspec.DecodeError):
        return None


class DealerSocket:
    """A DEALER socket and its monitor, used for a single connection to a single worker."""

    def __init__(self, context: zmq.SyncContext, address: Address) -> None:
        self.address = address
        self._socket = socket = context.socket(zmq.DEALER)
        socket.linger = 0
        socket.sndhwm = 0  # No limit is needed, as each open call has at most one request queued.
        socket.reconnect_ivl = 20
        socket.reconnect_ivl_max = 100
        socket.ipv6 = "://[" in address.endpoint
        if address.server_key and address.secret_key:
            socket.curve_serverkey = address.server_key.encode()
            socket.curve_secretkey = address.secret_key.encode()
            socket.curve_publickey = zmq.curve_public(address.secret_key.encode())
        self._monitor = socket.get_monitor_socket(sum(_DISCONNECT_REASONS), f"inproc://{new_id()}")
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
        # The connection has failed, which `disconnect_reason` will report.
        with suppress(zmq.Again):
            self._socket.send(frame, zmq.NOBLOCK)

    def receive(self) -> Iterator[bytes]:
        while _readable(self._socket):
            yield self._socket.recv()

    def disconnect_reason(self) -> DisconnectReason | None:
        if not _readable(self._monitor):
            return None
        event, _ = self._monitor.recv_multipart()
        return _DISCONNECT_REASONS[zmq.Event(memoryview(event)[:2].cast("H")[0])]

    def close(self, linger_ms: int = 0) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms)


def _readable(socket: zmq.SyncSocket) -> bool:
    return bool(zmq.zmq_poll([(socket, zmq.POLLIN)], 0))


_BUSY_PING_SECONDS = 0.25
_IDLE_PING_SECONDS = 2.0
_PING_REPLY_SECONDS = 0.5
_SILENCE_TIMEOUT_SECONDS = 10.0
# The shorter silence timeout for when there is another address to try.
_FAILOVER_TIMEOUT_SECONDS = 3.0
_FIRST_CONNECT_SECONDS = 0.5
_RECONNECT_SECONDS = 0.1

_REJECTIONS = {
    DisconnectReason.KEY_REFUSED: "does not allow this client's key",
    DisconnectReason.WRONG_SECURITY: (
        "and this client disagree on whether to use `key` and `server_key`"
    ),
}


class TransportListener(Protocol):
    """Receives the transport's replies and changes of state. `Connection` implements it."""

    def on_online(self, *, new_worker: bool, stopped: bool) -> None: ...
    def on_offline(self, *, drained: bool) -> None: ...
    def on_rejected(self, error: StokerError) -> None: ...
    def on_response(self, response: WorkerResponse) -> None: ...


class Transport:
    """Stays connected to one worker from a list of addresses, and fails over to the next."""

    def __init__(self, addresses: list[Address], listener: TransportListener) -> None:
        self._addresses = deque(addresses)
        """The first address is the current one. A failover rotates the list."""
        self._failed_attempts = 0
        """The number of disconnects since the last heartbeat from a worker that takes work."""
        self._rejected_by: set[Address] = set()
        self._draining = False
        self._listener = listener
        self._context = zmq.Context()
        self._client_id = new_id()
        self._dealer: DealerSocket | None = None
        self._ping_uuid: str | None = None
        self._silent_seconds = 0.0
        """The time since the last frame arrived, or since the socket was opened or closed."""
        self._silence_at_ping = self._seconds_since_ping = 0.0
        self._last_disconnect: DisconnectReason | None = None
        self._heartbeat: HeartbeatInfo | None = None
        self.online = False
        self.suspensions: list[Suspension] = []
        """Those of the worker, as of its latest heartbeat."""
        try:
            # Report a malformed address now, instead of at the first failover.
            for address in addresses[1:]:
                if found := resolve_address(address):
                    DealerSocket(self._context, found).close()
            self._connect()
        except StokerError:
            self._context.term()
            raise

    @property
    def _address(self) -> Address:
        return self._addresses[0]

    @property
    def sockets(self) -> tuple[zmq.SyncSocket, ...]:
        return self._dealer.sockets if self._dealer else ()

    @property
    def responsive(self) -> bool:
        """Whether a worker is connected and is not late in answering a ping."""
        return self.online and (
            self._ping_uuid is None
            or self._silent_seconds < self._silence_at_ping + _PING_REPLY_SECONDS
        )

    def unavailable_error(self, seconds: float) -> WorkerUnavailableError:
        endpoints = " or ".join(sorted(each.endpoint for each in self._addresses))
        message = f"No worker has answered at {endpoints} for {seconds:g} s"
        if self._last_disconnect is DisconnectReason.NO_HANDSHAKE:
            message += ". Something listens there, but ends the handshake: check the keys"
        return WorkerUnavailableError(message, endpoint=self._address.endpoint)

    def send(self, request: Request) -> None:
        assert self._dealer
        request.client_id = request.client_id or self._client_id
        frame = encode_request(request)
        if self._heartbeat and len(frame) > self._heartbeat.max_frame_bytes:
            raise too_large(len(frame), self._heartbeat.max_frame_bytes)
        self._dealer.send(frame)

    def receive(self) -> None:
        if (dealer := self._dealer) is None:
            return
        # Read the monitor first but act on it last, so that every reply that arrived before the
        # disconnect is handled.
        disconnect_reason = dealer.disconnect_reason()
        for frame in dealer.receive():
            self._silent_seconds = 0.0
            try:
                self._on_response(decode_response(frame))
            except msgspec.DecodeError as cause:
                log.warning("Skipped a reply that cannot be read: %s", cause)
            if dealer is not self._dealer:
                return
        if disconnect_reason:
            self._last_disconnect = disconnect_reason
            if disconnect_reason in _REJECTIONS and dealer.address == self._address:
                message = f"The worker at {self._address.endpoint} {_REJECTIONS[disconnect_reason]}"
                return self._on_rejected(AccessDeniedError(message))
            self._disconnect()

    def tick(self, seconds: float, *, busy: bool) -> None:
        """Advance the timers, and reconnect, disconnect or ping if that is due."""
        self._silent_seconds += seconds
        self._seconds_since_ping += seconds
        if self._dealer is None:
            if self._silent_seconds >= _RECONNECT_SECONDS:
                self._connect()
        elif self._silent_seconds > self._silence_timeout:
            self._disconnect()
        elif not self.online:
            if resolve_address(self._address) != self._dealer.address:
                self._connect()
        elif self._heartbeat and self._ping_uuid is None:
            interval = _BUSY_PING_SECONDS if busy else _IDLE_PING_SECONDS
            # Only a heartbeat tells that a suspension has ended, however many other frames arrive.
            is_due = self.suspensions and self._seconds_since_ping >= _BUSY_PING_SECONDS
            if is_due or self._silent_seconds >= min(interval, self._heartbeat.lease_seconds / 4):
                self._send_ping()

    def lease_may_have_expired(self, paused_seconds: float) -> bool:
        """Whether this process was paused so long that the worker may have dropped its state."""
        return self.online and bool(
            self._heartbeat and paused_seconds > self._heartbeat.lease_seconds / 2
        )

    def close(self) -> None:
        if self._dealer:
            if self.online:
                self.send(CloseClient(uuid=new_id()))
            self._dealer.close(linger_ms=200 if self.online else 0)
        self._dealer, self.online = None, False
        self._context.term()

    @property
    def _silence_timeout(self) -> float:
        if len(self._addresses) == 1:
            return _SILENCE_TIMEOUT_SECONDS
        if self.online:
            return _FAILOVER_TIMEOUT_SECONDS + self._silence_at_ping
        # Each pass through the list waits longer, so that a distant worker can connect.
        return min(
            _FIRST_CONNECT_SECONDS * (1 + self._failed_attempts // len(self._addresses)),
            _FAILOVER_TIMEOUT_SECONDS,
        )

    def _connect(self) -> None:
        if self._dealer:
            self._dealer.close()
        self._dealer, self._silent_seconds = None, 0.0
        if address := resolve_address(self._address):
            self._dealer = DealerSocket(self._context, address)
            self._send_ping()
        else:
            self._addresses.rotate(-1)

    def _disconnect(self) -> None:
        """Discard the socket, so that its queued requests cannot reach the next worker."""
        assert self._dealer
        self._dealer.close()
        self._dealer, self._silent_seconds = None, 0.0
        self._addresses.rotate(-1)
        self._failed_attempts += 1
        drained, self._draining = self._draining, False
        if self.online:
            self.online = False
            self._listener.on_offline(drained=drained)
            self._connect()

    def _send_ping(self) -> None:
        self._ping_uuid, self._silence_at_ping = new_id(), self._silent_seconds
        self._seconds_since_ping = 0.0
        lost_worker = (
            self._heartbeat and not self.online and KeepAliveParams(self._heartbeat.worker_id)
        )
        self.send(KeepAlive(lost_worker or None, uuid=self._ping_uuid))

    def _on_response(self, response: WorkerResponse) -> None:
        stopping = isinstance(response, Throw) and response.content.name == "WorkerUnavailableError"
        heartbeat = response.content if isinstance(response, Heartbeat) else None
        if stopping or (heartbeat and (heartbeat.draining or heartbeat.suspensions)):
            self._draining |= not heartbeat or heartbeat.draining
            # Fail over, unless every address has been tried. In that case, stay, so that open
            # answers can finish on this worker.
            if len(self._addresses) > 1 and self._failed_attempts < len(self._addresses):
                return self._disconnect()
        if response.uuid != self._ping_uuid:
            return self._listener.on_response(response)
        self._ping_uuid = None
        if isinstance(response, Heartbeat):
            self._on_heartbeat(response.content)
        elif isinstance(response, Throw):
            thrown = response.content
            self._on_rejected(error_named(thrown.name, thrown.message, thrown.details))

    def _on_heartbeat(self, heartbeat: HeartbeatInfo) -> None:
        if heartbeat.protocol != PROTOCOL_VERSION:
            message = (
                f"The worker speaks version {heartbeat.protocol} of the protocol, and this client"
                f" version {PROTOCOL_VERSION}. Upgrade the older one."
            )
            return self._on_rejected(WorkerUnavailableError(message))
        new_worker = (
            self._heartbeat is not None and self._heartbeat.worker_id != heartbeat.worker_id
        )
        # The worker restarted behind a proxy that kept the connection open.
        if self.online and new_worker:
            return self._disconnect()
        self.suspensions = heartbeat.suspensions
        if not (heartbeat.draining or heartbeat.suspensions):
            self._failed_attempts = 0
            self._rejected_by.clear()
        if not self.online:
            self._heartbeat, self._last_disconnect, self.online = heartbeat, None, True
            self._listener.on_online(new_worker=new_worker, stopped=heartbeat.last_worker_stopped)

    def _on_rejected(self, error: StokerError) -> None:
        """Try the next address. Report the error once every worker has rejected the client."""
        self._rejected_by.add(self._address)
        self._disconnect()
        if self._rejected_by >= set(self._addresses):
            self._listener.on_rejected(error)
