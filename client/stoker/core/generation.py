"""The call behind every chat or text completion, streamed or not.

It opens a stream with an Init request, and then pulls chunks until the last one. After a lost
connection it sends the Init again with the tokens received so far, and the worker replays them.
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

_INTERRUPT_TIMEOUT_SECONDS = 1.0
# The time between pulls when the caller needs only the whole answer, which saves messages.
_UNSTREAMED_GATHER_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Token:
    """One generated token, as `on_token` receives it."""

    id: int
    text: str
    """The text that the token adds. It is empty while that text is incomplete or held back."""
    part: Part
    index: int
    """Which of the `n` choices the token belongs to."""


def tokens_in(chunk: Chunk) -> Iterator[Token]:
    for choice in chunk.choices:
        for each in choice.tokens:
            yield Token(each.id, each.text, each.part, choice.index)


OnToken = Callable[[Token], object]


class GenerationCall(ComputeCall[Any]):
    """A completion. `results` gets each chunk if it is streamed, or else the whole answer."""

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
        super().__init__(connection, timeout, on_progress, has_callbacks=on_token is not None)
        self.on_token = on_token
        self.streamed, self.include_usage = body.stream, body.include_usage
        self.accepted = False
        """Whether a worker has accepted the request, or has started to load its model."""
        self._body = body
        only_needs_result = not body.stream and on_token is None and timeout is None
        self._gather_seconds = _UNSTREAMED_GATHER_SECONDS if only_needs_result else gather_seconds
        self._state = state
        self._resume_state = ResumeState(body)
        self._accumulator = None if body.stream else ChunkAccumulator()
        chat = isinstance(body, ChatCompletionRequest)
        self._batch_type: type[ChunkBatch[Any]] = (
            ChunkBatch[ChatCompletionChunk] if chat else ChunkBatch[CompletionChunk]
        )
        self._needs_close = False
        """Whether an Init was sent, so that the worker may have a stream to close."""
        self._stream_open = False
        """Whether the current worker has answered the Init, so the next request is a pull."""
        self._close_call: ControlCall[None] | None = None
        self._suspended = False
        self._interrupted = False

    def resume_from(self, earlier: Self) -> None:
        super().resume_from(earlier)
        self._resume_state, self._accumulator = earlier._resume_state, earlier._accumulator
        self.accepted, self._gather_seconds = earlier.accepted, earlier._gather_seconds

    def read(self) -> Any:
        """Return the stream's next chunk, or raise `ChannelClosedError`. Any thread may read."""
        return self.results.get()

    async def read_async(self) -> Any:
        return await self.results.aget()

    def close(self) -> None:
        """Discard the unread chunks, and cancel the call. Any thread may do this."""
        self.results.close(discard=True)
        self.cancel()

    def on_start(self) -> None:
        """Fix the model now, so that a later `reload` cannot change it during the answer."""
        self._bound_model = self._state.bind_model(self._body.model)
        self._record_chunk = self._state.last_answers.track(self._bound_model()[0])

    @property
    def usage(self) -> Usage:
        """The usage so far, which is exact once the call has ended. Any thread may read it."""
        return self._resume_state.usage

    @property
    def ready_to_send(self) -> bool:
        if self._interrupted:
            return True
        if self._suspended or (self._close_call and not self._close_call.ended):
            return False
        if self._callbacks and self._callbacks.full:
            return False
        return self.on_token is not None or not self.results.full

    def next_request(self) -> m.Request:
        if self._stream_open:
            pull = m.PullParams(self.uuid, self._resume_state.chunk_count, self._gather_seconds)
            return m.NextChunk(pull, uuid=new_id(), client_id=self.client_id)
        self._needs_close = True
        return self._init_request()

    def _init_request(self) -> m.ChatStreamInit | m.CompletionStreamInit:
        model, options = self._bound_model()
        resume = self._resume_state.to_resume(self.crashes)
        shared = (model or self._resume_state.model, options, resume)
        if isinstance(self._body, ChatCompletionRequest):
            chat = m.ChatParams(*shared, request=self._body)
            return m.ChatStreamInit(chat, uuid=self.uuid, client_id=self.client_id)
        text = m.CompletionParams(*shared, request=self._body)
        return m.CompletionStreamInit(text, uuid=self.uuid, client_id=self.client_id)

    def on_return(self, content: object) -> None:
        if self._stream_open:
            self.clear_crashes()
            batch = msgspec.convert(content, self._batch_type)
            self._on_chunks(batch.chunks)
            if batch.done:  # An answer that is attached to at its very end has no last chunk.
                self.end()
        else:
            self._resume_state.accept(msgspec.convert(content, StreamInfo))
            self._stream_open = self._is_running = self.accepted = True

    def on_progress(self, progress: Progress) -> None:
        self.accepted = True
        super().on_progress(progress)

    def on_throw(self, error: StokerError) -> None:
        if isinstance(error, StreamNotFoundError) and self._stream_open:
            self._on_stream_lost()
        else:
            self.end(error)

    def on_disconnect(self, *, drained: bool) -> None:
        super().on_disconnect(drained=drained)
        # Stop gathering chunks. Otherwise a request that crashes workers would get a chunk from
        # each new worker and lose the rest. That looks like progress, and would reset its crash
        # count.
        self._gather_seconds = 0.0
        self._on_stream_lost()

    def tick(self, seconds: float) -> None:
        super().tick(seconds)
        if self._interrupted and self.seconds_waiting > _INTERRUPT_TIMEOUT_SECONDS:
            self._abort()

    def interrupt(self) -> None:
        """Ask the worker to end the answer, or end it locally if no worker has the request.

        The worker's ending is preferred, because it includes any text that was held back as a
        possible stop string. `tick` ends the answer locally if the worker does not respond in time.
        """
        if self.ended or self._interrupted:
            return
        if not self._stream_open and not self.pending_uuid:
            return self._abort()
        self._interrupted, self.seconds_waiting = True, 0.0
        self._send_control(partial(m.InterruptGenerate, m.OptionalStreamParams(self.uuid)))
        self._connection.send_next(self)

    def suspend(self) -> None:
        """Close the stream to free the worker. After `resume`, the worker replays the tokens."""
        if not self.ended and not self._interrupted:
            self._suspended, self._stream_open = True, False
            self._connection.drop_request(self)
            self._close_stream()

    def resume(self) -> None:
        self._suspended = False
        self._connection.send_next(self)

    def end(self, error: StokerError | None = None) -> None:
        super().end(error)
        self._close_stream()

    def _on_chunks(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._resume_state.add(chunk)
            self._record_chunk(chunk)
            if self.on_token:
                for token in tokens_in(chunk):
                    self._deliver(self.on_token, token)
            if self._accumulator and (answer := self._accumulator.add(chunk)):
                self._deliver(self.results.put, answer)
        if not self._accumulator:
            self._deliver(self.results.put, *chunks)
        if chunks and chunks[-1].usage:
            self.end()

    def _on_stream_lost(self) -> None:
        self._stream_open = False
        if self._interrupted:
            self._abort()

    def _abort(self) -> None:
        """End the answer locally, with `finish_reason="abort"`."""
        self._on_chunks(self._resume_state.abort(self.uuid, self._bound_model()[0]))

    def _close_stream(self) -> None:
        # A later Init reuses the uuid, so `ready_to_send` waits for this close to be answered.
        if self._needs_close:
            self._needs_close = False
            self._close_call = self._send_control(partial(m.CloseStream, m.StreamParams(self.uuid)))

    def _discard_stream(self) -> None:
        """Give up the answer before its first chunk, in order to send a changed request."""
        self._close_stream()

    def _send_control(self, request: Callable[..., m.Request]) -> ControlCall[None]:
        request = partial(request, client_id=self.client_id)
        call = ControlCall(self._connection, request, NoneType, on_success=self._post_send_next)
        self._connection.start(call)
        return call


class ResumeState:
    """The tokens that a generation has received, from which a new worker can resume it."""

    def __init__(self, body: Body) -> None:
        self.chunk_count = 0
        self.corrects_usage = True
        """This is false where the last chunk's usage already covers the whole answer."""
        self._body = body
        self._info: StreamInfo | None = None
        self._choices: list[ResumedChoice] = []
        self._reasoning_tokens = 0
        self._final_usage: Usage | None = None
        self._start_time = time.monotonic()
        self._time_to_first_token = 0.0

    @property
    def model(self) -> str | None:
        return self._info.model_id if self._info else None

    @property
    def usage(self) -> Usage:
        prompt = self._info.prompt_tokens if self._info else 0
        completion = sum(len(each.tokens) for each in self._choices)
        return self._final_usage or Usage.of(prompt, completion, self._reasoning_tokens)

    def accept(self, info: StreamInfo) -> None:
        if self._info is None:
            self._info = info
            self._choices = [ResumedChoice([]) for _ in range(self._body.choice_count)]

    def add(self, chunk: Chunk) -> None:
        self.chunk_count += 1
        chunk.model = self.model or chunk.model
        for choice in chunk.choices:
            received = self._choices[choice.index]
            received.tokens += [token.id for token in choice.tokens]
            self._reasoning_tokens += sum(token.part == "reasoning" for token in choice.tokens)
            received.finished |= choice.finish_reason is not None
            if choice.tokens and not self._time_to_first_token:
                self._time_to_first_token = time.monotonic() - self._start_time
        self._final_usage = usage = chunk.usage
        if usage and self._info and self.corrects_usage:
            # The worker of a resumed generation saw only part of it, so correct its usage.
            usage.prompt_tokens = usage.prompt_tokens or self._info.prompt_tokens
            usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
            usage.completion_tokens_details.reasoning_tokens = self._reasoning_tokens
            self._set_timings(usage.extra)

    def to_resume(self, crashes: int) -> Resume | None:
        if (info := self._info) is None:
            return Resume(crashes=crashes) if crashes else None
        stream_fields = (info.seed, info.created, info.digest, info.context_size)
        return Resume(*stream_fields, self.chunk_count, self._choices, crashes, info.sampling)

    def abort(self, stream_id: str, model: str | None) -> list[Chunk]:
        """Return the final chunks that the worker would have sent after an interrupt."""
        self.accept(StreamInfo(0, int(time.time()), "", 0, 0, model or ""))
        assert self._info
        writer = ChunkWriter(stream_id, self._body, self._info.model_id, self._info.created)
        return writer.write_aborted(self._choices, self.usage)

    def _set_timings(self, timings: Timings) -> None:
        timings.e2e_latency_s = time.monotonic() - self._start_time
        timings.time_to_first_token_s = self._time_to_first_token
