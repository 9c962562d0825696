"""The ZeroMQ ROUTER socket: receives and sends frames, and tracks which connections are alive."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio.lowlevel
import zmq
from zmq.utils.monitor import recv_monitor_message

from stoker_engine.runtime.logs import log
from stoker_engine.server.binding import bind
from stoker_protocol.settings import WorkerSettings

_MAX_BACKLOG_BYTES = 64 * 2**20
_SECONDS_BETWEEN_YIELDS = 0.002  # A flood of frames must not keep the loop from its other work.
_SEND_MORE_NOBLOCK = int(zmq.NOBLOCK | zmq.SNDMORE)


ClientKey = tuple[str | None, str | bytes]
"""Identifies a client by its CURVE key, and by its own id or else its connection's."""


@dataclass(eq=False, slots=True)
class Peer:
    """One client connection."""

    id: bytes
    key: str | None
    """Its public CURVE key, if the socket uses CURVE."""
    alive: bool
    backlog: deque[bytes] = field(default_factory=deque)
    """Replies that ZeroMQ had no room for, and would have dropped."""
    backlog_bytes: int = 0

    def client_key(self, client_id: str | None) -> ClientKey:
        return (self.key, client_id or self.id)


FramesCallback = Callable[[Peer, list[bytes]], None]


class Router:
    """The socket. Unlike a plain ROUTER, it never drops a reply to a slow reader."""

    def __init__(self, settings: WorkerSettings) -> None:
        limits = settings.limits
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.router_mandatory = True
        socket.backlog = 1024
        socket.rcvhwm = 32
        socket.sndhwm = 256
        # ZeroMQ drops a connection without a reply for a frame over this size. It is well above
        # our own limit, so that most oversized frames get an error that says so.
        socket.maxmsgsize = max(4 * limits.max_frame_bytes, 64 * 2**20)
        # A client that is frozen or cut off must lose its connection before its lease ends,
        # because reconnecting is what makes it send its settings again.
        socket.heartbeat_ivl = int(limits.lease_seconds * 1000 / 6)
        socket.heartbeat_timeout = int(limits.lease_seconds * 1000 / 2)
        events = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        self._monitor = socket.get_monitor_socket(events)
        self._connections: dict[int, list[Peer]] = {}
        self._peers: dict[bytes, Peer] = {}
        self._peers_with_backlog: set[Peer] = set()
        self._wakeup = asyncio.Event()
        self.binding = bind(socket, settings)

    async def run(self, on_frames: FramesCallback) -> None:
        # ZeroMQ's descriptors are edge-triggered, so each wake-up must read all that is waiting.
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket.fileno(), self._wakeup.set)
        loop.add_reader(self._monitor.fileno(), self._read_monitor_events)
        self._read_monitor_events()
        yielded_at = loop.time()
        while True:
            self._flush()
            if not _readable(self._socket):
                self._wakeup.clear()
                await self._wakeup.wait()
                yielded_at = loop.time()
            elif loop.time() - yielded_at > _SECONDS_BETWEEN_YIELDS:
                await anyio.lowlevel.checkpoint()
                yielded_at = loop.time()
            else:
                self._receive_one(on_frames)

    def send(self, peer: Peer, frame: bytes, *, droppable: bool = False) -> None:
        if peer.alive and (peer.backlog or not self._try_send(peer, frame)) and not droppable:
            peer.backlog.append(frame)
            peer.backlog_bytes += len(frame)
            self._peers_with_backlog.add(peer)
        # A send can consume the edge-triggered signal that a frame has arrived.
        if self._peers_with_backlog or _readable(self._socket):
            self._wakeup.set()

    def close(self) -> None:
        """Close the socket. The process must exit before the event loop runs again."""
        self._flush()
        self._socket.disable_monitor()
        self.binding.release()
        self._monitor.close(linger=0)
        self._socket.close(linger=200)
        self._context.term()  # This waits for the last replies to leave.

    def _receive_one(self, on_frames: FramesCallback) -> None:
        identity, frames = self._socket.recv(), [self._socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._socket.recv(copy=False))
        self._read_monitor_events()
        peer = self._peers.get(identity) or self._add_peer(identity, frames[0])
        if peer.backlog_bytes <= _MAX_BACKLOG_BYTES:
            on_frames(peer, [frame.bytes for frame in frames])
        else:
            log.debug("Dropped a request from a connection that reads no replies")

    def _add_peer(self, identity: bytes, frame: zmq.Frame) -> Peer:
        # The monitor identifies a connection by its file descriptor. A closed connection's last
        # frames can arrive after the descriptor is reused, so a descriptor can have several peers.
        descriptor = int(frame.get(zmq.SRCFD))
        key = str(frame.get("User-Id")) if self._socket.curve_server else None
        peer = Peer(identity, key, alive=descriptor in self._connections)
        if peer.alive:
            self._connections[descriptor].append(peer)
            self._peers[identity] = peer
        return peer

    def _read_monitor_events(self) -> None:
        while _readable(self._monitor):
            event = recv_monitor_message(self._monitor)
            for peer in self._connections.pop(event["value"], []):
                self._remove_peer(peer)
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._connections[event["value"]] = []
            elif event["event"] == zmq.EVENT_LISTENING:
                self.binding.on_listening(event["value"])

    def _remove_peer(self, peer: Peer) -> None:
        if peer.alive:
            del self._peers[peer.id]
        peer.alive = False
        peer.backlog.clear()
        self._peers_with_backlog.discard(peer)

    def _flush(self) -> None:
        for peer in list(self._peers_with_backlog):
            while peer.backlog and self._try_send(peer, peer.backlog[0]) and peer.alive:
                peer.backlog_bytes -= len(peer.backlog.popleft())
            if not peer.backlog:
                self._peers_with_backlog.discard(peer)

    def _try_send(self, peer: Peer, frame: bytes) -> bool:
        """Return False if the peer's queue is full. A frame for a lost peer is discarded."""
        try:
            self._socket.send(peer.id, _SEND_MORE_NOBLOCK)
            self._socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._remove_peer(peer)
        return True


def _readable(socket: zmq.SyncSocket) -> bool:
    return bool(zmq.zmq_poll([(socket, zmq.POLLIN)], 0))
