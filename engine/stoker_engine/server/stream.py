"""Buffers an answer's chunks between their source and the client that pulls them."""

import asyncio
import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, Protocol

import anyio

from stoker_engine.decoding.loop import DecodeLoop, PreparedGeneration
from stoker_engine.output.generation import GenerationSpec
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.server.request import build_progress
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import Chunk, Usage
from stoker_protocol.errors import InvalidRequestError, StokerError, StreamNotFoundError
from stoker_protocol.messages import ResumedChoice
from stoker_protocol.results import ChunkBatch, Progress, Stage, StreamInfo

READ_AHEAD = 128
"""How many chunks the worker generates past the last one that the client has acknowledged."""
_MAX_GATHERED_CHUNKS = READ_AHEAD // 4
# Credit is returned in batches, so that a fast reader rarely costs the decode thread a command.
_MIN_CREDIT_GRANT = READ_AHEAD // 4
_UNREAD_AFTER_SECONDS = 1.0
_SECONDS_TO_ACKNOWLEDGE = 1.0


class Waiter(Protocol):
    """What waits for a stream's reply: a client's request, or the journal in its place."""

    def reply(self, content: object) -> None: ...
    def fail(self, error: StokerError) -> None: ...
    def send_progress(self, progress: Progress) -> None: ...


class _Pull(NamedTuple):
    """A request for chunks that is waiting until there are some."""

    request: Waiter
    after: int | None
    """How many chunks the client has. None asks for the next chunk alone."""


class ChunkBuffer(ABC):
    """One answer's unacknowledged chunks, and the requests that wait for them.

    A streamed answer replies to its Init as soon as it starts, and then replies to pulls. One that
    is not streamed accumulates its chunks, and replies to its request with the whole response.
    """

    def __init__(self, model_name: str, received: float, *, after: int, streamed: bool) -> None:
        """`after` is how many chunks the client of a resumed answer already has."""
        self._model_name, self._received = model_name, received
        self._accumulator = None if streamed else ChunkAccumulator()
        self._init_requests: list[Waiter] = []
        self._pulls: list[_Pull] = []
        self._chunks: list[Chunk] = []
        self._acknowledged = self._resumed_after = after
        self._gather_timer: asyncio.TimerHandle | None = None
        self._unsent_progress: Progress | None = None
        self.token_count = 0
        self.result: Any = None
        """The reply to the Init or, if it is not streamed, the whole response."""
        self.error: StokerError | None = None
        self.started = False
        """Whether its source has begun, so that a streamed answer has replied to its Init."""
        self.ended = False
        self.delivered = False
        """Whether the client has been sent the end."""
        self.unread_seconds = 0.0
        self.cancel_scope = anyio.CancelScope()
        """Encloses the task that provides the chunks. It is cancelled when the answer ends."""
        self.chunk_observers: list[Callable[[Chunk], object]] = []
        self.progress_observers: list[ProgressCallback] = []
        self.on_end: list[Callable[[], object]] = []
        self.convert_response: Callable[[Any], object] | None = None
        """Turns the whole response into the reply. It may raise a `StokerError`."""

    @property
    def streamed(self) -> bool:
        return self._accumulator is None

    @property
    def is_unread(self) -> bool:
        """Whether chunks are ready and the client has stopped pulling them."""
        idle = not self._pulls and self.unread_seconds > _UNREAD_AFTER_SECONDS
        return idle and bool(self._chunks)

    def attach(self, request: Waiter) -> None:
        """Take the request that began this generation, or a repeat of it."""
        self._init_requests.append(request)
        self._flush()

    def pull(self, request: Waiter, after: int | None, gather_seconds: float = 0) -> None:
        """Answer the request once there are chunks, after waiting `gather_seconds` for more."""
        if not self.streamed:
            raise StreamNotFoundError("That request is not streamed")
        if after is not None:
            available = self._acknowledged + len(self._chunks)
            if not self._acknowledged <= after <= available:
                allowed = f"from {self._acknowledged} to {available}"
                message = f"`after` is {after}, and must be {allowed}"
                raise InvalidRequestError(message, param="after")
            self._acknowledge(after)
        self._pulls.append(_Pull(request, after))
        self._stop_gathering()
        if gather_seconds and self._acknowledged > self._resumed_after:  # Never delay the first.
            loop = asyncio.get_running_loop()
            self._gather_timer = loop.call_later(gather_seconds, self._on_gather_timeout)
        self._flush()

    @abstractmethod
    def interrupt(self) -> None:
        """End the answer with `finish_reason: "abort"`, keeping what it has produced."""

    def on_chunks(self, chunks: list[Chunk]) -> None:
        if self.ended:
            return
        self.token_count += sum(len(choice.tokens) for chunk in chunks for choice in chunk.choices)
        for chunk, observe in product(chunks, self.chunk_observers):
            observe(chunk)
        if self._accumulator:
            for chunk in chunks:
                self.result = self._accumulator.add(chunk)
        else:
            self._chunks += chunks
        if chunks[-1].usage:
            self._end()
        self._flush()

    def on_progress(self, stage: Stage, completed: int, total: int) -> None:
        for observe in self.progress_observers:
            observe(stage, completed, total)
        step = (stage, completed, total)
        self._unsent_progress = build_progress(self._model_name, self._received, *step)
        self._flush()

    def on_error(self, error: StokerError) -> None:
        """The client can still pull the chunks that are ready. Later pulls get the error."""
        if not self.ended:
            self.delivered = not self.started
            self.error = copy.copy(error)  # The original's traceback would keep the request alive.
            self._end()
            self._flush()

    def _end(self) -> None:
        """An ended stream is kept for a lease, so it drops all that refers to its large request."""
        if self.convert_response and not self.error:
            try:
                self.result = self.convert_response(self.result)
            except StokerError as error:
                self.result, self.error = None, error
        self.ended, self.convert_response = True, None
        self.chunk_observers, self.progress_observers = [], []
        self.cancel_scope.cancel()
        while self.on_end:
            self.on_end.pop()()

    @abstractmethod
    def _on_acknowledged(self, count: int) -> None:
        """The client has this many chunks, so the source may provide more."""

    def _collect_gathered(self) -> None:  # noqa: B027
        """Take in any chunks that the source has held back while a pull was gathering."""

    def _on_gather_timeout(self) -> None:
        # Take in the undelivered chunks while still gathering, or the first would go out alone.
        self._collect_gathered()
        self._stop_gathering()
        self._flush()

    def _stop_gathering(self) -> None:
        if self._gather_timer:
            self._gather_timer.cancel()
            self._gather_timer = None
            self._collect_gathered()

    def _acknowledge(self, count: int) -> None:
        if count <= self._acknowledged:
            return
        del self._chunks[: count - self._acknowledged]
        self._acknowledged = count
        self._on_acknowledged(count)

    def _flush(self) -> None:
        """Send all progress and every reply that can be sent now."""
        self.unread_seconds = 0.0
        if self._unsent_progress:
            waiting = self._init_requests or [pull.request for pull in self._pulls]
            if waiting:
                waiting[-1].send_progress(self._unsent_progress)
                self._unsent_progress = None
        while self._init_requests and self.result is not None:
            self._init_requests.pop(0).reply(self.result)
        while self._init_requests and self.error:
            self._init_requests.pop(0).fail(self.error)
        self._pulls = [pull for pull in self._pulls if not self._answer_pull(pull)]

    def _answer_pull(self, pull: _Pull) -> bool:
        """Return False if the pull must go on waiting."""
        enough = _MAX_GATHERED_CHUNKS if self._gather_timer else 1
        if not self._chunks and self.error:
            pull.request.fail(self.error)
        elif not self.ended and len(self._chunks) < enough:
            return False
        elif pull.after is not None:
            pull.request.reply(ChunkBatch(self._chunks, self.ended and not self.error))
        elif self._chunks:
            pull.request.reply(self._chunks[0])
            self._acknowledge(self._acknowledged + 1)
        else:
            pull.request.reply(None)
        self.delivered = self.ended and (pull.after is not None or not self._chunks)
        return True


class StreamBuffer(ChunkBuffer):
    """The buffer that the decode loop fills. It is the loop's `GenerationListener`."""

    def __init__(
        self,
        spec: GenerationSpec,
        model: ModelSpec,
        decode_loop: DecodeLoop,
        *,
        after: int,
        streamed: bool,
    ) -> None:
        super().__init__(model.name, spec.received, after=after, streamed=streamed)
        self._spec: GenerationSpec | None = spec
        self._decode_loop = decode_loop
        self._credited = after
        self._first_chunk, self._first_acknowledgement = anyio.Event(), anyio.Event()
        self.model = model
        self.token_count = sum(len(choice.tokens) for choice in spec.replay)

    def start(self, prepared: PreparedGeneration, info: StreamInfo, *, suspect: bool) -> None:
        """Submit the generation to the decode loop.

        A crash suspect pauses after one step until the client acknowledges that step's chunks.
        Otherwise its next crash could lose the evidence that it had made progress.
        """
        self.started = True
        if not self.streamed:
            return self._decode_loop.submit(prepared, self, math.inf)
        self.result = info
        self._flush()
        credit = 1 if suspect else READ_AHEAD
        self._credited += credit
        self._decode_loop.submit(prepared, self, credit)

    async def wait_for_progress(self) -> None:
        """Return once the client has acknowledged a new chunk, or has had time to."""
        await self._first_chunk.wait()
        with anyio.move_on_after(_SECONDS_TO_ACKNOWLEDGE if self.streamed else 0):
            await self._first_acknowledgement.wait()

    def interrupt(self) -> None:
        if self.started:
            self._decode_loop.abort(self)
        elif spec := self._spec:
            choices = spec.replay or [ResumedChoice([])] * spec.body.choice_count
            self.result = StreamInfo(spec.seed, spec.created, "", 0, 0, self.model.name)
            self.on_chunks(spec.writer.write_aborted(choices, Usage.of(0, self.token_count)))

    @property
    def gathering(self) -> bool:
        return self._gather_timer is not None

    def on_chunks(self, chunks: list[Chunk]) -> None:
        self._first_chunk.set()
        super().on_chunks(chunks)

    def on_error(self, error: StokerError) -> None:
        if self.started and not self.ended:
            self._decode_loop.abort(self)
        super().on_error(error)

    def _on_acknowledged(self, count: int) -> None:
        self._first_acknowledgement.set()
        if not self.ended and (credit := count + READ_AHEAD - self._credited) >= _MIN_CREDIT_GRANT:
            self._credited += credit
            self._decode_loop.add_credit(self, credit)

    def _collect_gathered(self) -> None:
        self._decode_loop.deliver_outputs()

    def _end(self) -> None:
        self._spec = None
        super()._end()
