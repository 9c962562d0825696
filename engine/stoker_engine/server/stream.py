"""A generation as its client sees it: a buffer of numbered chunks, and the pulls that wait."""

import asyncio
import copy
import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import anyio

from stoker_engine.decoding.loop import DecodeLoop, Prepared
from stoker_engine.output.generation import GenerationSpec
from stoker_engine.server.call import Asker, Call, progress_of
from stoker_protocol.chunks import ChoiceDelta, ChunkAccumulator
from stoker_protocol.completions import ChatCompletion, Chunk, Completion, Usage
from stoker_protocol.errors import InvalidRequestError, StokerError, StreamNotFoundError
from stoker_protocol.results import ChunkBatch, Progress, Stage, StreamInfo

READ_AHEAD = 128
"""Chunks that the worker generates past the last one that the reader has confirmed."""
_MOST_GATHERED = READ_AHEAD // 4
_NEGLECTED_AFTER = 1.0


class _Pull(NamedTuple):
    call: Call
    after: int | None
    """None asks for the next chunk alone."""


class Stream:
    def __init__(
        self,
        order: GenerationSpec,
        model: str,
        after: int,
        decode_loop: DecodeLoop,
        *,
        streamed: bool,
    ) -> None:
        self._order: GenerationSpec | None = order
        self._received = order.received
        self._model = model
        self._decode_loop = decode_loop
        self._fold = None if streamed else ChunkAccumulator()
        self._openers: list[Asker] = []
        self._pulls: list[_Pull] = []
        self._chunks: list[Chunk] = []
        self._confirmed = after
        self._granted = self._began_after = after
        self._gathering: asyncio.TimerHandle | None = None
        self._progress: Progress | None = None
        self._answer: StreamInfo | ChatCompletion | Completion | None = None
        self._error: StokerError | None = None
        self.started = False
        self._produced, self._advanced = anyio.Event(), anyio.Event()
        self.scope = anyio.CancelScope()
        """Holds the task that prepares this stream, and then its model. Cancelled at the end."""
        self.on_end: Callable[[], None] = lambda: None
        self.observers: list[Callable[[Chunk], object]] = []
        self.ended = False
        self.delivered = False
        """Whether its reader has been sent the end."""
        self.unread_seconds = 0.0

    def open(self, call: Asker) -> None:
        """Take the request that made this stream, or a repeat of it."""
        self._openers.append(call)
        self._settle()

    def start(self, prepared: Prepared, accepted: StreamInfo, *, cautiously: bool) -> None:
        """A cautious start waits after one step, so that a crash cannot lose what it made."""
        self.started = True
        if self._fold:
            return self._decode_loop.submit(prepared, self, math.inf)
        self._answer = accepted
        self._settle()
        credit = 1 if cautiously else READ_AHEAD
        self._granted += credit
        self._decode_loop.submit(prepared, self, credit)

    async def advanced(self) -> None:
        """Return once the reader has confirmed a new chunk, or has had its chance to."""
        await self._produced.wait()
        with anyio.move_on_after(0 if self._fold else 1):
            await self._advanced.wait()

    def pull(self, call: Call, after: int | None, gather_seconds: float = 0) -> None:
        if self._fold:
            raise StreamNotFoundError("That request is not streamed")
        if after is not None:
            have = self._confirmed + len(self._chunks)
            if not self._confirmed <= after <= have:
                message = f"`after` is {after}, and must be from {self._confirmed} to {have}"
                raise InvalidRequestError(message, param="after")
            self._confirm(after)
        self._pulls.append(_Pull(call, after))
        self._stop_gathering()
        if gather_seconds and self._confirmed > self._began_after:  # A first token never waits.
            self._gathering = asyncio.get_running_loop().call_later(gather_seconds, self._gathered)
        self._settle()

    @property
    def gathering(self) -> bool:
        return self._gathering is not None

    @property
    def is_neglected(self) -> bool:
        return bool(self._chunks) and not self._pulls and self.unread_seconds > _NEGLECTED_AFTER

    def interrupt(self) -> None:
        if self.started:
            self._decode_loop.abort(self)
        elif self._order:
            self._abort_unstarted(self._order)

    def on_chunks(self, chunks: list[Chunk]) -> None:
        if self.ended:
            return
        self._produced.set()
        for chunk, observe in product(chunks, self.observers):
            observe(chunk)
        if self._fold:
            for chunk in chunks:
                self._answer = self._fold.add(chunk)
        else:
            self._chunks += chunks
        if chunks[-1].usage:
            self._end()
        self._settle()

    def on_progress(self, stage: Stage, completed: int, total: int) -> None:
        self._progress = progress_of(self._model, self._received, stage, completed, total)
        self._settle()

    def on_error(self, error: StokerError) -> None:
        """Chunks that are ready can still be pulled. After them, every pull gets the error."""
        if not self.ended:
            if self.started:
                self._decode_loop.abort(self)
            self.delivered = not self.started
            self._error = copy.copy(error)  # Its traceback holds the request.
            self._end()
            self._settle()

    def _abort_unstarted(self, order: GenerationSpec) -> None:
        so_far = [(len(each.tokens), each.finished) for each in order.replay]
        so_far = so_far or [(0, False)] * order.body.choice_count
        pieces = [
            ChoiceDelta(i, n == 0, "", "abort") for i, (n, done) in enumerate(so_far) if not done
        ]
        self._answer = StreamInfo(order.seed, order.created, "", 0, 0, self._model)
        self.on_chunks(order.writer.write_last(pieces, Usage.of(0, sum(n for n, _ in so_far))))

    def _end(self) -> None:
        self.ended, self._order = True, None
        self.scope.cancel()
        self.on_end()

    def _gathered(self) -> None:
        self._decode_loop.deliver()  # First, or the pull would be answered with one chunk.
        self._stop_gathering()
        self._settle()

    def _stop_gathering(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
            self._decode_loop.deliver()

    def _confirm(self, count: int) -> None:
        if count <= self._confirmed:
            return
        del self._chunks[: count - self._confirmed]
        self._confirmed = count
        self._advanced.set()
        # Credit goes back in lots, so that a fast reader costs the decode thread nothing.
        if not self.ended and (credit := count + READ_AHEAD - self._granted) >= READ_AHEAD // 4:
            self._granted += credit
            self._decode_loop.grant(self, credit)

    def _settle(self) -> None:
        """Send everything that can now be sent."""
        self.unread_seconds = 0.0
        if self._progress and (waiting := self._openers or [pull.call for pull in self._pulls]):
            waiting[-1].report(self._progress)
            self._progress = None
        while self._openers and (self._answer or self._error):
            if self._answer:
                self._openers.pop(0).reply(self._answer)
            elif self._error:
                self._openers.pop(0).fail(self._error)
        self._pulls = [pull for pull in self._pulls if not self._serve(pull)]

    def _serve(self, pull: _Pull) -> bool:
        if not self._chunks and self._error:
            pull.call.fail(self._error)
        elif not self.ended and len(self._chunks) < (_MOST_GATHERED if self._gathering else 1):
            return False
        elif pull.after is not None:
            pull.call.reply(ChunkBatch(self._chunks, self.ended and not self._error))
        elif self._chunks:
            pull.call.reply(self._chunks[0])
            self._confirm(self._confirmed + 1)
        else:
            pull.call.reply(None)
        self.delivered = self.ended and (pull.after is not None or not self._chunks)
        return True
