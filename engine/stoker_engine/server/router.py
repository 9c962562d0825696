"""The ROUTER socket: frames in, frames out, and which connections are alive."""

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
_MORE_NOW = int(zmq.NOBLOCK | zmq.SNDMORE)


@dataclass(eq=False, slots=True)
class Peer:
    """One connection."""

    id: bytes
    key: str | None
    alive: bool
    backlog: deque[bytes] = field(default_factory=deque)
    """Replies that ZeroMQ had no room for, and would have dropped."""
    backlog_bytes: int = 0


Receive = Callable[[Peer, list[bytes]], None]


class Router:
    def __init__(self, settings: WorkerSettings) -> None:
        limits = settings.limits
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.router_mandatory = True
        socket.backlog = 1024
        socket.rcvhwm = 32
        socket.sndhwm = 256
        # Past this ZeroMQ drops the connection, so a frame that is merely too large must get in.
        socket.maxmsgsize = max(4 * limits.max_frame_bytes, 64 * 2**20)
        # A client that is frozen or cut off must lose its connection before its lease ends:
        # reconnecting is what tells it to restore its settings.
        socket.heartbeat_ivl = int(limits.lease_seconds * 1000 / 6)
        socket.heartbeat_timeout = int(limits.lease_seconds * 1000 / 2)
        self._monitor = socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._connections: dict[int, list[Peer]] = {}
        self._peers: dict[bytes, Peer] = {}
        self._behind: set[Peer] = set()
        self._stirred = asyncio.Event()
        self.binding = bind(socket, settings)

    async def run(self, receive: Receive) -> None:
        # The descriptors only signal that something changed, so each signal drains everything.
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket.fileno(), self._stirred.set)
        loop.add_reader(self._monitor.fileno(), self._watch_connections)
        self._watch_connections()
        yielded_at = loop.time()
        while True:
            self._flush()
            if not _readable(self._socket):
                self._stirred.clear()
                await self._stirred.wait()
                yielded_at = loop.time()
            elif loop.time() - yielded_at > _SECONDS_BETWEEN_YIELDS:
                await anyio.lowlevel.checkpoint()
                yielded_at = loop.time()
            else:
                self._receive_one(receive)

    def send(self, peer: Peer, frame: bytes, *, droppable: bool = False) -> None:
        if peer.alive and (peer.backlog or not self._try_send(peer, frame)) and not droppable:
            peer.backlog.append(frame)
            peer.backlog_bytes += len(frame)
            self._behind.add(peer)
        if self._behind or _readable(self._socket):  # A send can use up the socket's signal.
            self._stirred.set()

    def close(self) -> None:
        """The process must end before the event loop runs again."""
        self._flush()
        self._socket.disable_monitor()
        self.binding.release()
        self._monitor.close(linger=0)
        self._socket.close(linger=200)
        self._context.term()  # This waits for the last replies to leave.

    def _receive_one(self, receive: Receive) -> None:
        identity, frames = self._socket.recv(), [self._socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._socket.recv(copy=False))
        self._watch_connections()
        peer = self._peers.get(identity) or self._meet(identity, frames[0])
        if peer.backlog_bytes <= _MAX_BACKLOG_BYTES:
            receive(peer, [frame.bytes for frame in frames])
        else:
            log.debug("Dropped a request from a connection that reads no replies")

    def _meet(self, identity: bytes, frame: zmq.Frame) -> Peer:
        # The monitor names connections by descriptor. A closed one's last frames can arrive after
        # its descriptor is reused, so one descriptor can have several peers.
        descriptor = int(frame.get(zmq.SRCFD))
        key = str(frame.get("User-Id")) if self._socket.curve_server else None
        peer = Peer(identity, key, alive=descriptor in self._connections)
        if peer.alive:
            self._connections[descriptor].append(peer)
            self._peers[identity] = peer
        return peer

    def _watch_connections(self) -> None:
        while _readable(self._monitor):
            event = recv_monitor_message(self._monitor)
            for peer in self._connections.pop(event["value"], []):
                self._bury(peer)
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._connections[event["value"]] = []

    def _bury(self, peer: Peer) -> None:
        if peer.alive:
            del self._peers[peer.id]
        peer.alive = False
        peer.backlog.clear()
        self._behind.discard(peer)

    def _flush(self) -> None:
        for peer in list(self._behind):
            while peer.backlog and self._try_send(peer, peer.backlog[0]) and peer.alive:
                peer.backlog_bytes -= len(peer.backlog.popleft())
            if not peer.backlog:
                self._behind.discard(peer)

    def _try_send(self, peer: Peer, frame: bytes) -> bool:
        """False if the peer's queue is full. A peer that has gone is owed nothing."""
        try:
            self._socket.send(peer.id, _MORE_NOW)
            self._socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._bury(peer)
        return True


def _readable(socket: zmq.SyncSocket) -> bool:
    return bool(zmq.zmq_poll([(socket, zmq.POLLIN)], 0))
