"""Streams a durable answer to one client, from the journal."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from stoker_engine.server.durable.answers import DurableAnswers
from stoker_engine.server.durable.journal import Entry
from stoker_engine.server.request import as_stoker_error
from stoker_engine.server.stream import READ_AHEAD, ChunkBuffer
from stoker_protocol.errors import InvalidRequestError, JournalError, error_named
from stoker_protocol.results import Stage, StreamInfo

_POLL_SECONDS = 0.05  # Only an answer that another worker runs has to be polled.


class AnswerReader(ChunkBuffer):
    """The buffer that the journal fills. Closing it leaves the answer running."""

    def __init__(self, answers: DurableAnswers, *, after: int, streamed: bool) -> None:
        super().__init__("", time.monotonic(), after=after, streamed=streamed)
        self._answers = answers
        self._position = after
        self._entry: Entry | None = None
        self._interrupted = False
        self._has_room = anyio.Event()
        self._reported: tuple[Stage, int, int] | None = None

    def interrupt(self) -> None:
        self._interrupted = True
        if self._entry and not self.ended:
            self._answers.cancel_soon(self._entry)

    async def run(self, find: Callable[[], Awaitable[Entry]]) -> None:
        """Return when the stream has ended. Its result or error is then in the buffer."""
        try:
            with self.cancel_scope:
                self._entry = entry = await find()
                self._model_name = entry.answer.model_id
                if self._position > (count := entry.answer.chunks):
                    message = f"`after` is {self._position}, and the answer has {count} chunks"
                    raise InvalidRequestError(message, param="after")
                if self._interrupted:
                    self.interrupt()
                elif entry.answer.resumable:
                    with suppress(JournalError):  # On a full disk, its chunks can still be read.
                        await self._answers.resume(entry, retry=True)
                await self._follow(entry)
        except Exception as cause:
            self.on_error(as_stoker_error(cause))

    async def _follow(self, entry: Entry) -> None:
        while not self.ended:
            run = self._answers.run_of(entry)
            changed = run.changed if run else None  # Taken first, so that no change is missed.
            if run and (chunks := run.chunks_after(self._position)) is not None:
                entry = run.entry
            else:
                entry, chunks = await self._answers.journal.read(entry, self._position, READ_AHEAD)
            self._start_if_known(entry)
            if chunks:
                self._position += len(chunks)
                self.on_chunks(chunks)
                await self._wait_for_room()
            if self.ended or self._position < entry.answer.chunks:
                continue
            if error := entry.error:
                raise error_named(error.name, error.message, error.details)
            if not entry.running:  # The client already had the last chunk.
                self._end()
                self._flush()
            elif run and changed:
                if run.progress and run.progress is not self._reported:
                    self._reported = run.progress
                    self.on_progress(*run.progress)
                await changed.wait()
                if run.unrecorded_error:
                    raise run.unrecorded_error
            else:
                await self._answers.resume(entry)
                await anyio.sleep(_POLL_SECONDS)

    def _start_if_known(self, entry: Entry) -> None:
        """An answer that was cancelled before it started has chunks, but no `info`."""
        answer = entry.answer
        if not self.started and (entry.info or answer.chunks):
            self.started = True
            if self.streamed:
                created = int(answer.created)
                self.result = entry.info or StreamInfo(0, created, "", 0, 0, answer.model_id)
                self._flush()

    async def _wait_for_room(self) -> None:
        while len(self._chunks) >= READ_AHEAD:
            self._has_room = anyio.Event()
            await self._has_room.wait()

    def _on_acknowledged(self, count: int) -> None:
        self._has_room.set()
