"""Reads and parses request bodies, so that a slow or large one holds up no other caller."""

import gc
from collections import defaultdict
from functools import partial

import anyio
from starlette.requests import Request

from stoker.gateway.failures import ReadTimeoutError
from stoker.gateway.quota import Allocation
from stoker_protocol.codec import decode_body, too_large
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.requests import Body
from stoker_protocol.settings import Limits

AnyBody = Body | EmbeddingRequest

_SLOWEST_BYTES_PER_SECOND = 16 * 2**10
_MOST_PARSED_INLINE = 16 * 2**10


class BodyReader:
    """Receives a body by a deadline, and parses a large one off the event loop."""

    def __init__(self, limits: Limits, read_seconds: float) -> None:
        self._limits, self._read_seconds = limits, read_seconds
        # More threads would only take turns with the GIL, and leave the event loop less of it.
        self._parser = anyio.CapacityLimiter(1)
        self._caller_locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def read(
        self, request: Request, kind: type[AnyBody], memory: Allocation
    ) -> tuple[AnyBody, int]:
        """Return the body, and the number of choices that it asks for."""
        data = await self._receive(request, memory)
        if len(data) <= _MOST_PARSED_INLINE:
            return self._parse(data, kind)
        # Each caller has one body in the parser's queue at most, so callers take turns.
        async with self._caller_locks[request.user.name]:
            parse = partial(self._parse_without_gc, data, kind)
            return await anyio.to_thread.run_sync(parse, limiter=self._parser)

    def _parse_without_gc(self, data: bytes, kind: type[AnyBody]) -> tuple[AnyBody, int]:
        """The decoder holds the GIL, and collections would make that several times as long."""
        gc.disable()
        try:
            return self._parse(data, kind)
        finally:
            gc.enable()

    def _parse(self, data: bytes, kind: type[AnyBody]) -> tuple[AnyBody, int]:
        body = decode_body(data, kind, self._limits)
        return body, 1 if isinstance(body, EmbeddingRequest) else body.choice_count

    async def _receive(self, request: Request, memory: Allocation) -> bytes:
        """What has arrived extends the deadline, so a large body may take long on a slow link."""
        most, data = self._limits.max_frame_bytes, bytearray()
        if (declared := int(request.headers.get("content-length", 0))) > most:
            raise too_large(declared, most)
        with anyio.move_on_after(self._read_seconds) as timer:
            async for block in request.stream():
                data += block
                if len(data) > most:
                    raise too_large(len(data), most)
                memory.take(len(block))
                extended = timer.deadline + len(block) / _SLOWEST_BYTES_PER_SECOND
                timer.deadline = min(extended, anyio.current_time() + self._read_seconds)
            return bytes(data)
        raise ReadTimeoutError(
            f"The request's body stalled after {len(data)} bytes, or came too slowly for"
            f" {self._read_seconds:g} s (http.read_timeout_seconds)"
        )
