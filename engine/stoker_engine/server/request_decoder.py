"""Decodes frames into requests. A large one is decoded on a thread, so no other client waits."""

from collections import deque
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from stoker_engine.server.admission import SharedLimit
from stoker_engine.server.router import ClientKey, Peer, Router
from stoker_protocol import messages as m
from stoker_protocol.codec import BadFrameError, Encoding, decode_request, read_header
from stoker_protocol.errors import InvalidRequestError, OverloadedError
from stoker_protocol.settings import Limits

_LARGE_FRAME_BYTES = 2**14  # Decoding a smaller frame takes a few milliseconds at worst.


class RequestDecoder:
    """Decodes each client's frames, and passes the requests on in the order that they came."""

    def __init__(
        self,
        router: Router,
        limits: Limits,
        tasks: TaskGroup,
        handle: Callable[[Peer, bytes, m.WorkerRequest], None],
    ) -> None:
        self._router, self._limits, self._tasks, self._handle = router, limits, tasks, handle
        self._backlogs: dict[ClientKey, deque[tuple[Peer, bytes, Callable[[], None]]]] = {}
        self._bytes = SharedLimit(limits, "max_queue_bytes", "bytes of requests to be decoded")
        # Decoding needs the GIL, so a second thread would only take more of it from the others.
        self._thread = anyio.CapacityLimiter(1)

    def on_frames(self, peer: Peer, frames: list[bytes]) -> None:
        frame = frames[0]
        try:
            if len(frames) > 1:
                error = InvalidRequestError(f"A message is one frame, not {len(frames)}")
                raise BadFrameError(Encoding.JSON, "", error)
            if len(frame) > _LARGE_FRAME_BYTES:
                header = read_header(frame, self._limits)
                return self._enqueue(peer.client_key(header.client_id), peer, frame, header.uuid)
            request = decode_request(frame, self._limits)
            key = peer.client_key(request.client_id)
            # A keepAlive skips the backlog, or the client would conclude that the worker froze.
            if key in self._backlogs and not isinstance(request, m.KeepAlive):
                return self._enqueue(key, peer, frame, request.uuid)
        except BadFrameError as bad:
            return self._router.send(peer, bad.reply)
        self._handle(peer, frame, request)

    def _enqueue(self, key: ClientKey, peer: Peer, frame: bytes, uuid: str) -> None:
        try:
            release = self._bytes.acquire(key, len(frame))
        except OverloadedError as error:
            raise BadFrameError(Encoding.of(frame), uuid, error) from None
        if key not in self._backlogs:
            self._backlogs[key] = deque()
            self._tasks.start_soon(self._decode_backlog, key)
        self._backlogs[key].append((peer, frame, release))

    async def _decode_backlog(self, key: ClientKey) -> None:
        backlog = self._backlogs[key]
        while backlog:
            peer, frame, release = backlog.popleft()
            decoded = await anyio.to_thread.run_sync(self._decode, frame, limiter=self._thread)
            release()
            if isinstance(decoded, bytes):
                self._router.send(peer, decoded)
            else:
                self._handle(peer, frame, decoded)
        del self._backlogs[key]

    def _decode(self, frame: bytes) -> m.WorkerRequest | bytes:
        """Return the request, or the reply that refuses it. Raising would keep the frame alive."""
        try:
            return decode_request(frame, self._limits)
        except BadFrameError as bad:
            return bad.reply
