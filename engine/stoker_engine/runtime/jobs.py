"""Runs slow work off the event loop, with progress reports, cancellation and thread quotas."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import ClassVar, Generic, TypeVar

import anyio

from stoker_protocol.errors import AbortedError, OverloadedError
from stoker_protocol.results import Stage

ProgressCallback = Callable[[Stage, int, int], None]
"""Takes a stage, the amount completed and the total. Raises `AbortedError` to cancel the work."""

REPORT_INTERVAL = 0.1
"""The seconds between the reports of blocked work, which is also how soon it notices a cancel."""


T = TypeVar("T")

_MIN_REPORT_GAP = 0.05
_MAX_THREADS = 1024


class SharedJob(Generic[T]):
    """Work that runs once and reports its progress to every request that waits for it."""

    def __init__(self, work: Callable[["SharedJob[T]"], Awaitable[T]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._last_report: tuple[Stage, int, int] | None = None
        self._reported_at = 0.0
        self._waiters: list[ProgressCallback] = []
        self.abandoned = False
        self.task = asyncio.ensure_future(work(self))

    def report(self, stage: Stage, completed: int, total: int) -> None:
        """Report progress from any thread. Raises `AbortedError` once every waiter has left."""
        if self.abandoned:
            raise AbortedError("No one waits for this any more")
        if stage == "download" and (stage, completed, total) == self._last_report:
            return  # A stalled download must not postpone its client's timeout.
        now = time.monotonic()
        is_milestone = (
            self._last_report is None or self._last_report[0] != stage or 0 < completed == total
        )
        if is_milestone or now - self._reported_at > _MIN_REPORT_GAP:
            self._last_report, self._reported_at = (stage, completed, total), now
            self._loop.call_soon_threadsafe(self._broadcast, stage, completed, total)

    def _broadcast(self, stage: Stage, completed: int, total: int) -> None:
        for report in self._waiters:
            report(stage, completed, total)

    async def wait(self, report: ProgressCallback) -> T:
        """Wait for the result. If every waiter is cancelled, the job is abandoned."""
        self._waiters.append(report)
        try:
            if self._last_report:
                report(*self._last_report)
            return await asyncio.shield(self.task)
        finally:
            self._waiters.remove(report)
            self.abandoned = not self._waiters


class SharedJobs(Generic[T]):
    """The running jobs by key, so that requests for the same work share one job."""

    def __init__(self) -> None:
        self._running: dict[Hashable, SharedJob[T]] = {}

    def find(self, key: Hashable) -> SharedJob[T] | None:
        job = self._running.get(key)
        return job if job and not job.abandoned and not job.task.done() else None

    async def share(
        self, key: Hashable, work: Callable[[SharedJob[T]], Awaitable[T]], report: ProgressCallback
    ) -> T:
        """Wait for the job with this key, and start it if it is not running."""
        if (job := self.find(key)) is None:
            job = self._running[key] = SharedJob(work)
            job.task.add_done_callback(lambda _: self._forget(key, job))
        return await job.wait(report)

    def _forget(self, key: Hashable, job: SharedJob[T]) -> None:
        if self._running.get(key) is job:
            del self._running[key]
        if not job.task.cancelled():
            job.task.exception()  # Otherwise asyncio logs the error of an abandoned job.


class ThreadQuota:
    """Limits the threads that one client's requests hold. Further requests wait for a slot."""

    _total_in_use: ClassVar[int] = 0
    """The threads that all clients hold together."""

    def __init__(self, limit: int) -> None:
        self._free = asyncio.Semaphore(limit)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold a slot during a block. Use this for work whose thread ends soon after a cancel."""
        await self._acquire()
        try:
            yield
        finally:
            self._release()

    async def run(self, work: Callable[[], T]) -> T:
        """Run work on a thread. After a cancel, the thread keeps its slot until the work ends."""

        def on_done(done: asyncio.Future[T]) -> None:
            self._release()
            done.exception()  # Otherwise asyncio logs the error after a cancel.

        await self._acquire()
        running = run_on_new_thread(work)
        running.add_done_callback(on_done)
        return await asyncio.shield(running)

    async def _acquire(self) -> None:
        await self._free.acquire()
        if ThreadQuota._total_in_use >= _MAX_THREADS:
            self._free.release()
            message = f"The limit of {_MAX_THREADS} threads for requests is reached"
            raise OverloadedError(message, limit=_MAX_THREADS)
        ThreadQuota._total_in_use += 1

    def _release(self) -> None:
        ThreadQuota._total_in_use -= 1
        self._free.release()


def run_on_new_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run work on a new thread, which exits when the work ends.

    A pooled thread would keep the OpenMP threads that llama.cpp started for it. OpenMP stops
    spin-waiting when it has more threads than cores, which slows every later decode step. The
    result is a future and not a task, because a `SystemExit` that escapes from a task stops the
    event loop.
    """
    outcome: Future[T] = Future()
    # A running future cannot be cancelled, so the thread can always set its result.
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except StopIteration as error:  # An asyncio future cannot hold this exception.
            outcome.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="job", daemon=True).start()
    return asyncio.wrap_future(outcome)


async def run_cancellable(work: Callable[[ProgressCallback], T], report: ProgressCallback) -> T:
    """Run work on a thread. A cancel stops the work at its next report, and waits for it to end.

    The caller can therefore release a model that the work uses as soon as this returns.
    """

    async def run(job: SharedJob[T]) -> T:
        return await run_on_new_thread(lambda: work(job.report))

    job = SharedJob(run)
    try:
        return await job.wait(report)
    finally:
        with anyio.CancelScope(shield=True), suppress(Exception):
            await asyncio.shield(job.task)
