"""Finds the request that crashes the worker, so that it fails and the others do not.

A request that was running during two crashes is a suspect. Suspects run one at a time until each
has made progress, so a third crash has only one possible cause among them.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_protocol.errors import WorkerCrashedError
from stoker_protocol.messages import CRASHES_TO_FAIL, CRASHES_TO_RUN_ALONE
from stoker_protocol.results import Stage

_SECONDS_TO_SEND = 0.05
_REPORT_EVERY_SECONDS = 0.25
_ISOLATION_SECONDS = 30.0


class QuarantineTicket(NamedTuple):
    """A request's permission to load its model and run."""

    report: ProgressCallback
    """Takes the progress of its load."""
    on_loaded: Callable[[], object]
    """Call this once the model is loaded, so that no suspect waits for the rest of the work."""
    release: Callable[[], object]
    """Ends a suspect's turn early, once it has made progress."""


class Quarantine:
    """Lets suspects take turns, and pauses all other work for them just after a real crash.

    Only the client counts a request's crashes, and it may be wrong or lie. So other work is paused
    only if the last worker did crash, and only during this worker's first seconds.
    """

    def __init__(self, decode_loop: DecodeLoop, *, follows_a_crash: bool) -> None:
        self._decode_loop = decode_loop
        self._isolation_ends = time.monotonic() + _ISOLATION_SECONDS * follows_a_crash
        self._suspect_lock = anyio.Lock()
        self._isolating = False
        self._loading: set[object] = set()
        self._changed = anyio.Event()

    @asynccontextmanager
    async def admit(
        self, request: object, crashes: int, report: ProgressCallback
    ) -> AsyncIterator[QuarantineTicket]:
        """Wait until the request may load its model and run."""
        if crashes >= CRASHES_TO_FAIL:
            raise WorkerCrashedError(f"The worker died {crashes} times on this request")
        suspect = crashes >= CRASHES_TO_RUN_ALONE
        set_active = partial(self._set_isolated if suspect else self._set_loading, request)

        def report_load(stage: Stage, completed: int, total: int) -> None:
            # A request that waits for another model's memory must not hold up that model's work.
            if stage in ("queue", "load"):
                set_active(stage == "load")
            report(stage, completed, total)

        with ExitStack() as held:
            if suspect:
                if self._suspect_lock.locked():
                    report("queue", 0, 1)
                await self._suspect_lock.acquire()
                held.callback(self._suspect_lock.release)
            held.callback(set_active, False)
            if suspect:
                await self._begin_turn(request, report)
            else:
                await self._wait_while(lambda: self._isolating, report)
                set_active(True)
            yield QuarantineTicket(report_load, partial(set_active, suspect), held.close)

    def expire(self) -> None:
        """Let the other work continue if the time for isolation is over."""
        if self._isolating and not self._may_isolate:
            self._set_isolated(None, False)

    @property
    def _may_isolate(self) -> bool:
        return time.monotonic() < self._isolation_ends

    async def _begin_turn(self, suspect: object, report: ProgressCallback) -> None:
        self._isolating = self._may_isolate
        # Wait for other requests' loads, because one of them could be what crashes this worker.
        await self._wait_while(lambda: self._isolating and bool(self._loading), report)
        self._set_isolated(suspect, True)
        # The client counts a crash against a suspect only after this message has reached it.
        report("queue", 1, 1)
        await anyio.sleep(_SECONDS_TO_SEND)

    async def _wait_while(self, condition: Callable[[], bool], report: ProgressCallback) -> None:
        while condition():
            report("queue", 0, 1)  # This keeps the client's timeout from expiring.
            with anyio.move_on_after(_REPORT_EVERY_SECONDS):
                await self._changed.wait()

    def _set_loading(self, request: object, loading: bool) -> None:
        (self._loading.add if loading else self._loading.discard)(request)
        self._notify()

    def _set_isolated(self, suspect: object, isolated: bool) -> None:
        self._isolating = isolated and self._may_isolate
        self._decode_loop.isolate(suspect if self._isolating else None)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
