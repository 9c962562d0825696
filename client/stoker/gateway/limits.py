"""Limits on what one caller's requests may use, so that they hold up no other caller."""

import gc
from collections import Counter, defaultdict
from collections.abc import Sized
from typing import Self

import anyio
from starlette.requests import Request

from stoker.gateway.adapter import Adapter, Command, ReadTimeoutError, StokerRequest
from stoker_protocol.codec import too_large
from stoker_protocol.errors import OverloadedError
from stoker_protocol.settings import Limits

_MIN_BYTES_PER_SECOND = 16 * 2**10


class Quota:
    """Shares a limit: half is reserved for the API keys in equal parts, and half is for any key."""

    def __init__(self, limit: int, unit: str, setting: str, keys: Sized) -> None:
        self._limit, self._unit, self._setting, self._keys = limit, unit, setting, keys
        self._used: Counter[str] = Counter()

    def check(self, caller: str, amount: int) -> None:
        """Raise `OverloadedError` if the caller may not use this much more."""
        key_count = max(len(self._keys), 1)
        reserved = max(self._limit // (2 * key_count), 1)
        if (excess := self._used[caller] + amount - reserved) <= 0:
            return
        others = (max(used - reserved, 0) for name, used in self._used.items() if name != caller)
        if excess + sum(others) > self._limit - key_count * reserved:
            share = "this API key's share of " if key_count > 1 else ""
            message = f"The request would exceed {share}the limit of {self._limit} {self._unit}"
            raise OverloadedError(f"{message} ({self._setting})", limit=self._limit)

    def add(self, caller: str, amount: int) -> None:
        self._used[caller] += amount
        if not self._used[caller]:
            del self._used[caller]


class Allocation:
    """The part of a quota that one request holds until its `with` block ends."""

    def __init__(self, quota: Quota, caller: str) -> None:
        self._quota, self._caller, self._amount = quota, caller, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.add(-self._amount)

    def take(self, amount: int) -> None:
        """Hold this much more, or raise `OverloadedError`."""
        self._quota.check(self._caller, amount)
        self.add(amount)

    def add(self, amount: int) -> None:
        """Hold this much more even past the limit, which then refuses the caller's next request."""
        self._amount += amount
        self._quota.add(self._caller, amount)


class BodyReader:
    """Receives a request's body within a deadline, and parses a large one off the event loop."""

    def __init__(self, limits: Limits, timeout: float) -> None:
        self._limits, self._timeout = limits, timeout
        # Parsing holds the GIL, so more threads would only take more time from the event loop.
        self._parser_thread = anyio.CapacityLimiter(1)
        self._caller_locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def read(
        self, request: Request, adapter: Adapter, memory: Allocation
    ) -> StokerRequest | Command:
        data = await self._receive(request, memory)
        await adapter.fetch_references(data)
        if not adapter.may_be_slow(data):
            return adapter.parse(data, self._limits)
        # Each caller has at most one body waiting for the thread, so that callers take turns.
        async with self._caller_locks[request.user.name]:
            return await anyio.to_thread.run_sync(
                self._parse_without_gc, adapter, data, limiter=self._parser_thread
            )

    def _parse_without_gc(self, adapter: Adapter, data: bytes) -> StokerRequest | Command:
        """Garbage collections would make the decoder hold the GIL several times as long."""
        gc.disable()
        try:
            return adapter.parse(data, self._limits)
        finally:
            gc.enable()

    async def _receive(self, request: Request, memory: Allocation) -> bytes:
        """Each block extends the deadline, so that a large body can arrive over a slow link."""
        max_bytes, data = self._limits.max_frame_bytes, bytearray()
        if (declared := int(request.headers.get("content-length", 0))) > max_bytes:
            raise too_large(declared, max_bytes)
        with anyio.move_on_after(self._timeout) as timer:
            async for block in request.stream():
                data += block
                if len(data) > max_bytes:
                    raise too_large(len(data), max_bytes)
                memory.take(len(block))
                extended = timer.deadline + len(block) / _MIN_BYTES_PER_SECOND
                timer.deadline = min(extended, anyio.current_time() + self._timeout)
            return bytes(data)
        raise ReadTimeoutError(
            f"The request's body stalled after {len(data)} bytes, or came too slowly for"
            f" {self._timeout:g} s (http.read_timeout_seconds)"
        )
