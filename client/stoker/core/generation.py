"""A chat or text completion, streamed or not: Init, then pulls, and Init again to resume.

What a generation has been given so far, which is all that a new worker needs to carry on.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any, Self

import msgspec

from stoker.core.call import CallConnection, ComputeCall, ControlCall, OnProgress, new_id
from stoker.core.client_state import ClientState
from stoker_protocol import messages as m
from stoker_protocol.chunks import ChunkAccumulator, ChunkWriter
from stoker_protocol.completions import (
    ChatCompletionChunk,
    Chunk,
    CompletionChunk,
    Part,
    Timings,
    Usage,
)
from stoker_protocol.errors import StokerError, StreamNotFoundError
from stoker_protocol.messages import Resume, ResumedChoice
from stoker_protocol.requests import Body, ChatCompletionRequest
from stoker_protocol.results import ChunkBatch, Progress, StreamInfo

_SECONDS_TO_INTERRUPT = 1.0
_GATHER_UNWATCHED = 0.25  # Seconds between pulls, when no one sees the tokens as they come.


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str
    """What the token adds to the answer, which can be nothing yet."""
    part: Part
    index: int
    """Which of the `n` choices it belongs to."""


def tokens_in(chunk: Chunk) -> Iterator[Token]:
    for choice in chunk.choices:
        for each in choice.tokens:
            yield Token(each.id, each.text, each.part, choice.index)


OnToken = Callable[[Token], object]


class GenerationCall(ComputeCall[Any]):
    """Its mailbox gets each chunk if it is streamed, and the whole answer if not."""

    def __init__(
        self,
        connection: CallConnection,
        body: Body,
        *,
        state: ClientState,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        on_token: OnToken | None = None,
        gather_seconds: float = 0.0,
    ) -> None:
        super().__init__(connection, timeout, on_progress, calls_back=on_token is not None)
        self.on_token = on_token
        self.streamed, self.include_usage = body.stream, body.include_usage
        self.accepted = False
        """Whether a worker has accepted it, or is getting its model."""
        self._body = body
        unwatched = not body.stream and on_token is None and timeout is None
        self._gather_seconds = _GATHER_UNWATCHED if unwatched else gather_seconds
        self._state = state
        self._transcript = ResumeState(body)
        self._fold = None if body.stream else ChunkAccumulator()
        chat = isinstance(body, ChatCompletionRequest)
        self._pulled: type[ChunkBatch[Any]] = (
            ChunkBatch[ChatCompletionChunk] if chat else ChunkBatch[CompletionChunk]
        )
        self._held = False
        """Whether a worker may hold a stream for it."""
        self._attached = False
        self._closing: ControlCall[None] | None = None
        self._suspended = False
        self._interrupted = False

    def resume_from(self, earlier: Self) -> None:
        super().resume_from(earlier)
        self._transcript, self._fold = earlier._transcript, earlier._fold
        self.accepted, self._gather_seconds = earlier.accepted, earlier._gather_seconds

    def on_start(self) -> None:
        """The model is settled now, so that a later `reload` cannot change it in mid-answer."""
        self._pin = self._state.pin(self._body.model)
        self._last_answers = self._state.last_answers.track(self._pin()[0])

    @property
    def usage(self) -> Usage:
        """Exact at the end, and until then what has been received. Any thread may read it."""
        return self._transcript.usage

    @property
    def wants_reply(self) -> bool:
        if self._interrupted:
            return True
        if self._suspended or (self._closing and not self._closing.ended):
            return False
        if self._callbacks and self._callbacks.errands.full:
            return False
        return self.on_token is not None or not self.results.full

    def next_request(self) -> m.Request:
        if self._attached:
            pull = m.PullParams(self.uuid, self._transcript.count, self._gather_seconds)
            return m.NextChunk(pull, uuid=new_id(), client_id=self.client_id)
        self._held = True
        model, options = self._pin()
        shared = (model or self._transcript.model, options, self._transcript.resume(self.crashes))
        if isinstance(self._body, ChatCompletionRequest):
            chat = m.ChatParams(*shared, request=self._body)
            return m.ChatStreamInit(chat, uuid=self.uuid, client_id=self.client_id)
        text = m.CompletionParams(*shared, request=self._body)
        return m.CompletionStreamInit(text, uuid=self.uuid, client_id=self.client_id)

    def on_return(self, content: object) -> None:
        if self._attached:
            self.clear_crashes()
            self._on_chunks(msgspec.convert(content, self._pulled).chunks)
        else:
            self._transcript.accept(msgspec.convert(content, StreamInfo))
            self._attached = self._had_turn = self.accepted = True

    def on_progress(self, progress: Progress) -> None:
        self.accepted = True
        super().on_progress(progress)

    def on_throw(self, error: StokerError) -> None:
        if isinstance(error, StreamNotFoundError) and self._attached:
            self._detach()
        else:
            self.end(error)

    def on_lost(self, *, drained: bool) -> None:
        super().on_lost(drained=drained)
        # If it kills workers, each would die with chunks gathered, and it would seem to advance.
        self._gather_seconds = 0.0
        self._detach()

    def age(self, seconds: float) -> None:
        super().age(seconds)
        if self._interrupted and self.waited > _SECONDS_TO_INTERRUPT:
            self._abort()

    def interrupt(self) -> None:
        """The worker's ending is better than ours, as it releases text held for a stop string."""
        if self.ended or self._interrupted:
            return
        if not self._attached and not self.asked:
            return self._abort()
        self._interrupted, self.waited = True, 0.0
        self._tell(partial(m.InterruptGenerate, m.OptionalStreamParams(self.uuid)))
        self._connection.advance(self)

    def suspend(self) -> None:
        """Free the worker. If the reader comes back, the generation is replayed."""
        if not self.ended and not self._interrupted:
            self._suspended, self._attached = True, False
            self._connection.withdraw(self)
            self._release()

    def unsuspend(self) -> None:
        self._suspended = False
        self._connection.advance(self)

    def end(self, error: StokerError | None = None) -> None:
        super().end(error)
        self._release()

    def _on_chunks(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._transcript.add(chunk)
            self._last_answers(chunk)
            if self.on_token:
                for token in tokens_in(chunk):
                    self._deliver(self.on_token, token)
            if self._fold and (whole := self._fold.add(chunk)):
                self._deliver(self.results.put, whole)
        if not self._fold:
            self._deliver(self.results.put, *chunks)
        if chunks and chunks[-1].usage:
            self.end()

    def _detach(self) -> None:
        self._attached = False
        if self._interrupted:
            self._abort()

    def _abort(self) -> None:
        self._on_chunks(self._transcript.abort(self.uuid, self._pin()[0]))

    def _release(self) -> None:
        # The next Init has the same uuid, so it waits until the last one's reply has come.
        if self._held:
            self._held = False
            self._closing = self._tell(partial(m.CloseStream, m.StreamParams(self.uuid)))

    def _tell(self, request: Callable[..., m.Request]) -> ControlCall[None]:
        request = partial(request, client_id=self.client_id)
        question = ControlCall(self._connection, request, NoneType, then=self._nudge)
        self._connection.start(question)
        return question


class ResumeState:
    def __init__(self, body: Body) -> None:
        self.count = 0
        self._body = body
        self._accepted: StreamInfo | None = None
        self._choices: list[ResumedChoice] = []
        self._reasoning_tokens = 0
        self._final: Usage | None = None
        self._began = time.monotonic()
        self._first_token_after = 0.0

    @property
    def model(self) -> str | None:
        return self._accepted.model_id if self._accepted else None

    @property
    def usage(self) -> Usage:
        prompt = self._accepted.prompt_tokens if self._accepted else 0
        completion = sum(len(each.tokens) for each in self._choices)
        return self._final or Usage.of(prompt, completion, self._reasoning_tokens)

    def accept(self, accepted: StreamInfo) -> None:
        if self._accepted is None:
            self._accepted = accepted
            self._choices = [ResumedChoice([]) for _ in range(self._body.choice_count)]

    def add(self, chunk: Chunk) -> None:
        self.count += 1
        chunk.model = self.model or chunk.model
        for choice in chunk.choices:
            so_far = self._choices[choice.index]
            so_far.tokens += [token.id for token in choice.tokens]
            self._reasoning_tokens += sum(token.part == "reasoning" for token in choice.tokens)
            so_far.finished |= choice.finish_reason is not None
            if choice.tokens and not self._first_token_after:
                self._first_token_after = time.monotonic() - self._began
        if chunk.usage and self._accepted:
            # A worker knows only its own part of a generation that was resumed.
            usage = self._final = chunk.usage
            usage.prompt_tokens = usage.prompt_tokens or self._accepted.prompt_tokens
            usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
            usage.completion_tokens_details.reasoning_tokens = self._reasoning_tokens
            self._time(usage.extra)

    def resume(self, crashes: int) -> Resume | None:
        if (given := self._accepted) is None:
            return Resume(crashes=crashes) if crashes else None
        head = (given.seed, given.created, given.digest, given.context_size)
        return Resume(*head, self.count, self._choices, crashes)

    def abort(self, stream_id: str, model: str | None) -> list[Chunk]:
        """Write the ending that the worker would have, had it been there to be interrupted."""
        self.accept(StreamInfo(0, int(time.time()), "", 0, 0, model or ""))
        assert self._accepted
        writer = ChunkWriter(stream_id, self._body, self._accepted.model_id, self._accepted.created)
        return writer.write_aborted(self._choices, self.usage)

    def _time(self, timings: Timings) -> None:
        timings.e2e_latency_s = time.monotonic() - self._began
        timings.time_to_first_token_s = self._first_token_after
