"""Runs one durable answer. The journal pulls its stream, exactly as a client would."""

import asyncio
import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from stoker_engine.runtime.logs import log
from stoker_engine.server.context import LoadContext, ServerState
from stoker_engine.server.durable.journal import Claim, Journal
from stoker_engine.server.inference import GenerationTask
from stoker_engine.server.request import as_stoker_error
from stoker_engine.server.session import Session
from stoker_engine.server.stream import Waiter
from stoker_protocol.completions import Chunk
from stoker_protocol.errors import (
    AbortedError,
    AnswerNotFoundError,
    JournalError,
    StokerError,
    WorkerCrashedError,
)
from stoker_protocol.messages import CRASHES_TO_RUN_ALONE
from stoker_protocol.results import ChunkBatch, Progress, Stage

_GATHER_SECONDS = 0.05  # Each batch costs a flush to disk.


class _Reply:
    """A `Waiter` that is awaited."""

    def __init__(self) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def reply(self, content: object) -> None:
        if isinstance(content, ChunkBatch):  # The stream goes on adding to its list.
            content = ChunkBatch([*content.chunks], content.done)
        if not self.future.done():
            self.future.set_result(content)

    def fail(self, error: StokerError) -> None:
        if not self.future.done():
            self.future.set_exception(copy.copy(error))

    def send_progress(self, progress: Progress) -> None:
        pass


class Run:
    """One worker's part of a durable answer, from its claim until it ends or is lost."""

    def __init__(self, server: ServerState, journal: Journal, session: Session, claim: Claim):
        """Admit the generation, or raise the error that refuses it."""
        entry, request, resume = claim
        catalogue = {each.model_id: each for each in request.catalogue}
        session.catalogue |= catalogue  # An engine looks up its models there.
        client = Session(catalogue=catalogue, store_threads=session.store_threads)
        model = server.catalogue.resolve(client, entry.answer.model_id, request.options)
        self._task = GenerationTask(
            LoadContext(server, session, entry.crashes),
            model,
            request.body,
            stream_id=entry.answer.id,
            received=time.monotonic(),
            resume=resume,
            streamed=True,
        )
        self._journal = journal
        self._was_started = entry.info is not None
        # After a crash, gathered chunks could be lost to the next one, and hide where it happens.
        self._gather_seconds = 0.0 if entry.crashes else _GATHER_SECONDS
        self.entry, self.session, self.stream = entry, session, self._task.stream
        self._latest_chunks: list[Chunk] = []
        self.progress: tuple[Stage, int, int] | None = None
        """The latest report, until a chunk follows it."""
        self.changed = anyio.Event()
        """Set, and replaced, when there is new progress or something new in the journal."""
        self.ended = anyio.Event()
        self.unrecorded_error: StokerError | None = None
        """A failure that could not be written to the journal."""

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            self.stream.progress_observers.append(lambda *step: self._on_progress(tasks, *step))
            tasks.start_soon(self._task.run)
            try:
                await self._journal_chunks()
            except Exception as cause:
                self.stream.on_error(error := as_stoker_error(cause))
                await self._record_failure(error)

    def chunks_after(self, count: int) -> list[Chunk] | None:
        """Return the committed chunks after the first `count`, if they are still in memory."""
        missing, latest = self.entry.answer.chunks - count, self._latest_chunks
        return latest[len(latest) - missing :] if 0 <= missing <= len(latest) else None

    def end(self) -> None:
        self.ended.set()
        self._notify()

    async def _journal_chunks(self) -> None:
        journal, stream = self._journal, self.stream
        self.entry = await journal.record_start(self.entry, await _ask(stream.attach))
        self._notify()
        while self.entry.running:
            after, seconds = self.entry.answer.chunks, self._gather_seconds
            batch = await _ask(lambda waiter: stream.pull(waiter, after, seconds))  # noqa: B023
            self.progress = None
            self.entry = await journal.record_chunks(self.entry, batch.chunks)
            self._latest_chunks = batch.chunks
            self._notify()

    async def _record_failure(self, error: StokerError) -> None:
        """An answer may go on once there is room on the disk, or once its model is back."""
        cannot_restart = self._was_started and not self.stream.started
        resumable = isinstance(error, JournalError) or cannot_restart
        try:
            await self._journal.record_failure(
                self.entry, error, resumable=resumable and not isinstance(error, WorkerCrashedError)
            )
        except (AbortedError, AnswerNotFoundError):
            return  # It was cancelled, deleted or taken over.
        except JournalError:
            self.unrecorded_error = error
        log.warning("The durable answer %s has failed: %s", self.entry.answer.id, error)

    def _on_progress(self, tasks: TaskGroup, stage: Stage, completed: int, total: int) -> None:
        self.progress = (stage, completed, total)
        self._notify()
        if self.entry.crashes >= CRASHES_TO_RUN_ALONE and self.progress == ("queue", 1, 1):
            tasks.start_soon(self._record_turn)

    async def _record_turn(self) -> None:
        with suppress(StokerError):  # The next write meets the same error, and ends the run.
            await self._journal.record_turn(self.entry)

    def _notify(self) -> None:
        self.changed.set()
        self.changed = anyio.Event()


async def _ask(send: Callable[[Waiter], object]) -> Any:
    send(reply := _Reply())
    return await reply.future
