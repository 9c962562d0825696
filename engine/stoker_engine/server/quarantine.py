"""Runs a request that has seen two workers die by itself, so that a third death convicts it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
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
    """A request that waits for other models' memory holds up no one here, suspect or not."""

    def __init__(self, decode_loop: DecodeLoop) -> None:
        self._decode_loop = decode_loop
        self._turn = anyio.Lock()
        self._closed = False
        self._starting: set[object] = set()

    @asynccontextmanager
    async def admit(self, who: object, crashes: int, report: Report) -> AsyncIterator[Turn]:
        """Wait until `who` may load and run."""
        if crashes >= CRASHES_TO_FAIL:
            raise WorkerCrashedError(f"The worker died {crashes} times on this request")
        alone = crashes >= CRASHES_TO_RUN_ALONE
        set_busy = partial(self._isolate if alone else self._count, who)

        def watch(stage: Stage, completed: int, total: int) -> None:
            if stage in ("queue", "load"):
                set_busy(stage == "load")
            report(stage, completed, total)

        async with self._alone(report) if alone else nullcontext():
            while self._closed and not alone:
                report("queue", 0, 1)
                await anyio.sleep(_TIME_TO_SEND)
            try:
                set_busy(True)
                if alone:
                    # The client counts a crash only against a request that it knows had its turn.
                    report("queue", 1, 1)
                    await anyio.sleep(_TIME_TO_SEND)
                yield Turn(alone, watch, partial(set_busy, alone))
            finally:
                set_busy(False)

    @asynccontextmanager
    async def _alone(self, report: Report) -> AsyncIterator[None]:
        if self._turn.locked():
            report("queue", 0, 1)
        async with self._turn:
            self._closed = True
            try:
                while self._starting:  # Another's load could be what kills this worker.
                    report("queue", 0, 1)
                    await anyio.sleep(_TIME_TO_SEND)
                yield
            finally:
                self._closed = False

    def _count(self, who: object, starting: bool) -> None:
        (self._starting.add if starting else self._starting.discard)(who)

    def _isolate(self, who: object, running: bool) -> None:
        self._closed = running
        self._decode_loop.isolate(who if running else None)
