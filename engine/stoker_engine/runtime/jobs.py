"""Slow work that runs once, on a thread of its own, for however many requests wait for it.

How slow work tells of its progress.
"""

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
"""Takes a stage, and what is completed of a total. Raises `AbortedError` if no one is waiting."""

REPORT_EVERY = 0.1
"""Seconds between the reports of work that waits, which is how soon it notices a cancel."""


T = TypeVar("T")

_REPORT_INTERVAL = 0.05
_MOST_THREADS = 1024


class SharedJob(Generic[T]):
    def __init__(self, work: Callable[["SharedJob[T]"], Awaitable[T]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._last: tuple[Stage, int, int] | None = None
        self._reported_at = 0.0
        self._waiters: list[ProgressCallback] = []
        self.abandoned = False
        self.task = asyncio.ensure_future(work(self))

    def report(self, stage: Stage, completed: int, total: int) -> None:
        """Any thread may call this. It is also where abandoned work stops."""
        if self.abandoned:
            raise AbortedError("No one waits for this any more")
        if stage == "download" and (stage, completed, total) == self._last:
            return  # A stalled download must not put off its client's timeout.
        now = time.monotonic()
        is_news = self._last is None or self._last[0] != stage or 0 < completed == total
        if is_news or now - self._reported_at > _REPORT_INTERVAL:
            self._last, self._reported_at = (stage, completed, total), now
            self._loop.call_soon_threadsafe(self._tell, stage, completed, total)

    def _tell(self, stage: Stage, completed: int, total: int) -> None:
        for report in self._waiters:
            report(stage, completed, total)

    async def wait(self, report: ProgressCallback) -> T:
        self._waiters.append(report)
        try:
            if self._last:
                report(*self._last)
            return await asyncio.shield(self.task)
        finally:
            self._waiters.remove(report)
            self.abandoned = not self._waiters


class SharedJobs(Generic[T]):
    def __init__(self) -> None:
        self._running: dict[Hashable, SharedJob[T]] = {}

    def find(self, key: Hashable) -> SharedJob[T] | None:
        job = self._running.get(key)
        return job if job and not job.abandoned and not job.task.done() else None

    async def share(
        self, key: Hashable, work: Callable[[SharedJob[T]], Awaitable[T]], report: ProgressCallback
    ) -> T:
        """Join the job with this key, or start it."""
        if (job := self.find(key)) is None:
            job = self._running[key] = SharedJob(work)
            job.task.add_done_callback(lambda _: self._forget(key, job))
        return await job.wait(report)

    def _forget(self, key: Hashable, job: SharedJob[T]) -> None:
        if self._running.get(key) is job:
            del self._running[key]
        if not job.task.cancelled():
            job.task.exception()  # Or asyncio logs the error of a job that everyone left.


class ThreadQuota:
    """Limits the threads that one client's requests hold. Further requests wait their turn."""

    _taken: ClassVar[int] = 0
    """By all clients together."""

    def __init__(self, most: int) -> None:
        self._free = asyncio.Semaphore(most)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """For work whose thread ends soon after a cancel."""
        await self._acquire()
        try:
            yield
        finally:
            self._release()

    async def run(self, work: Callable[[], T]) -> T:
        """If this is cancelled, the thread keeps its slot until the work ends."""

        def on_done(done: asyncio.Future[T]) -> None:
            self._release()
            done.exception()  # Or asyncio logs an error that no one waits for.

        await self._acquire()
        running = run_on_new_thread(work)
        running.add_done_callback(on_done)
        return await asyncio.shield(running)

    async def _acquire(self) -> None:
        await self._free.acquire()
        if ThreadQuota._taken >= _MOST_THREADS:
            self._free.release()
            message = f"The limit of {_MOST_THREADS} threads for requests is reached"
            raise OverloadedError(message, limit=_MOST_THREADS)
        ThreadQuota._taken += 1

    def _release(self) -> None:
        ThreadQuota._taken -= 1
        self._free.release()


def run_on_new_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """The thread ends with its work.

    A pooled one would keep the OpenMP threads that llama.cpp gave it, and OpenMP stops spinning
    when it has more threads than cores, which slows every later decode step. The result is a
    future and not a task, because a `SystemExit` that leaves a task stops the event loop.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()  # A cancel must leave it able to take the result.

    def run() -> None:
        try:
            outcome.set_result(work())
        except StopIteration as error:  # No future can carry this one.
            outcome.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="job", daemon=True).start()
    return asyncio.wrap_future(outcome)


async def run_cancellable(work: Callable[[ProgressCallback], T], report: ProgressCallback) -> T:
    """Run work that uses a model. If this is cancelled, it stops the work and waits for it."""

    async def run(job: SharedJob[T]) -> T:
        return await run_on_new_thread(lambda: work(job.report))

    job = SharedJob(run)
    try:
        return await job.wait(report)
    finally:
        with anyio.CancelScope(shield=True), suppress(Exception):
            await asyncio.shield(job.task)
