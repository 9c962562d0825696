"""Runs a request that has seen two workers die by itself, so that a third death convicts it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.store.report import Report
from stoker_protocol.errors import WorkerCrashedError
from stoker_protocol.messages import CRASHES_TO_FAIL, CRASHES_TO_RUN_ALONE

_TIME_TO_SEND = 0.05


class Quarantine:
    def __init__(self, decode_loop: DecodeLoop) -> None:
        self._decode_loop = decode_loop
        self._turn = anyio.Lock()
        self._starting = 0

    @asynccontextmanager
    async def admit(self, who: object, crashes: int, report: Report) -> AsyncIterator[bool]:
        """Wait until `who` may load and run, and yield whether it now does so alone."""
        if crashes >= CRASHES_TO_FAIL:
            raise WorkerCrashedError(f"The worker died {crashes} times on this request")
        if self._turn.locked():
            report("queue", 0, 1)
        if crashes < CRASHES_TO_RUN_ALONE:
            if self._turn.locked():
                async with self._turn:
                    pass
            self._starting += 1
            try:
                yield False
            finally:
                self._starting -= 1
            return
        async with self._turn:
            while self._starting:  # Another's load could be what kills this worker.
                report("queue", 0, 1)
                await anyio.sleep(_TIME_TO_SEND)
            self._decode_loop.isolate(who)
            try:
                # The client counts a crash only against a request that it knows had its turn.
                report("queue", 1, 1)
                await anyio.sleep(_TIME_TO_SEND)
                yield True
            finally:
                self._decode_loop.isolate(None)
