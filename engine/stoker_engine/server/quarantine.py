"""Runs a request that has seen two workers die by itself, so that a third death convicts it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.store.report import Report
from stoker_protocol.errors import WorkerCrashedError
from stoker_protocol.messages import CRASHES_TO_FAIL, CRASHES_TO_RUN_ALONE
from stoker_protocol.results import Stage

_TIME_TO_SEND = 0.05


class Turn(NamedTuple):
    alone: bool
    report: Report
    """For its load."""
    under_way: Callable[[], object]
    """Says that it has its model, so that no suspect waits for the rest of its work."""


class Quarantine:
    def __init__(self, decode_loop: DecodeLoop) -> None:
        self._decode_loop = decode_loop
        self._turn = anyio.Lock()
        self._starting: set[object] = set()

    @asynccontextmanager
    async def admit(self, who: object, crashes: int, report: Report) -> AsyncIterator[Turn]:
        """Wait until `who` may load and run."""
        if crashes >= CRASHES_TO_FAIL:
            raise WorkerCrashedError(f"The worker died {crashes} times on this request")
        if self._turn.locked():
            report("queue", 0, 1)
        if crashes < CRASHES_TO_RUN_ALONE:
            if self._turn.locked():
                async with self._turn:
                    pass
            self._starting.add(who)
            try:
                yield Turn(False, report, partial(self._starting.discard, who))
            finally:
                self._starting.discard(who)
            return

        def watch(stage: Stage, completed: int, total: int) -> None:
            # If it waits for another model's memory, that model's streams must be able to end.
            self._decode_loop.isolate(None if stage == "queue" else who)
            report(stage, completed, total)

        async with self._turn:
            while self._starting:  # Another's load could be what kills this worker.
                report("queue", 0, 1)
                await anyio.sleep(_TIME_TO_SEND)
            self._decode_loop.isolate(who)
            try:
                # The client counts a crash only against a request that it knows had its turn.
                report("queue", 1, 1)
                await anyio.sleep(_TIME_TO_SEND)
                yield Turn(True, watch, partial(self._decode_loop.isolate, who))
            finally:
                self._decode_loop.isolate(None)
