"""One turn of a conversation, and the sliding window that fits its prompt into the context.

The I/O thread owns a turn, so the history stays correct even if the app never reads the answer.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from stoker.conversation.history import History, PendingAnswer, PlainMessage
from stoker.core.call import CallConnection
from stoker.core.channels import CallbackThread
from stoker.core.durable import DurableCall
from stoker.core.generation import GenerationCall
from stoker.core.logs import log
from stoker.structured.typed_output import AnswerParser
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import ChatCompletion, ChatCompletionChunk, Chunk, ToolCall
from stoker_protocol.errors import (
    AbortedError,
    ContextWindowSizeExceededError,
    RequestTimeoutError,
    StokerError,
    WorkerUnavailableError,
)
from stoker_protocol.requests import ChatCompletionRequest, Message, TextPart
from stoker_protocol.results import StreamInfo

OnDropped = Callable[[list[PlainMessage]], object]

_TEXT_KEYS = ("content", "reasoning_content")


class Turn(GenerationCall):
    """A generation that appends its answer to a history, and slides the window if necessary."""

    parser: AnswerParser[Any] | None = None
    """Decodes the answer, if its `response_format` is a type. Only the reader uses it."""

    def __init__(
        self,
        connection: CallConnection,
        body: ChatCompletionRequest,
        *,
        before: History,
        prompted: History,
        slides: bool,
        on_dropped: OnDropped | None,
        continues: bool = False,
        **options: Any,
    ) -> None:
        """`prompted` is the history to answer, and `body` holds its window.

        If the request fails before its first token, the history is rolled back to `before`. With
        `continues`, the answer extends the last message of `prompted`.
        """
        super().__init__(connection, body, **options)
        self.final_history: History | None = None
        """Set once, before the caller is told that the turn has ended. Any thread may read it."""
        self.tool_calls: list[ToolCall] = []
        """The calls that the answer ended in order to make. It is set before `final_history`."""
        self._chat = body
        self._continues = continues
        self._before = before
        self._prompted = self._windowed = prompted
        self._may_slide = slides
        self._on_dropped = on_dropped
        self._received = ChunkAccumulator()
        self.has_token = False
        if slides and on_dropped and not self._callbacks:
            self._callbacks = CallbackThread(self._post_send_next)

    def current_history(self) -> History:
        """Return the history as it would be if the turn ended now."""
        if self.final_history:
            return self.final_history
        if self.has_token and self._continues:
            return self._windowed.with_last(
                _joined(self._prompted.messages[-1], self._partial_answer())
            )
        if self.has_token:
            return self._windowed.with_appended(self._partial_answer())
        if self._continues or len(self._prompted.messages) < len(self._before.messages):
            return self._before  # `regenerate` keeps the old answer until the new one starts.
        return self._prompted.with_answer()

    def finish_if_abandoned(self) -> History | None:
        """End the turn if the app has interrupted it or left its loop. Returns `final_history`."""
        if not self.final_history and (self._interrupted or self._suspended):
            self._abort()
        return self.final_history

    def on_return(self, content: object) -> None:
        if self._may_slide and not self._interrupted:
            accepted = msgspec.convert(content, StreamInfo)
            if self._slide(accepted.prompt_tokens, accepted.context_size):
                return
        self._may_slide = False  # A replay needs the same prompt that the answer began with.
        super().on_return(content)

    def on_throw(self, error: StokerError) -> None:
        if self._may_slide and isinstance(error, ContextWindowSizeExceededError):
            if self._interrupted:
                return self._abort()
            if self._slide(error.details["prompt_tokens"], error.details["limit"]):
                return
        super().on_throw(error)

    def end(self, error: StokerError | None = None) -> None:
        self._set_final_history(error)
        super().end(error)

    def abandon(self, error: StokerError | None = None) -> None:
        self._set_final_history(error)
        super().abandon(error)

    def _on_chunks(self, chunks: list[Chunk]) -> None:
        if not self.has_token and any(each.tokens for c in chunks for each in c.choices):
            self.has_token = True
            self._report_dropped()
        for chunk in chunks:
            if isinstance(answer := self._received.add(chunk), ChatCompletion):
                if answer.choices[0].finish_reason == "tool_calls":
                    self.tool_calls = answer.choices[0].message.tool_calls or []
                self._set_final_history(None)
        super()._on_chunks(chunks)

    def _set_final_history(self, error: StokerError | None) -> None:
        if not self.final_history:
            self.final_history = (
                self._before if error and not self.has_token else self.current_history()
            )

    def _slide(self, prompt_tokens: int, limit: int) -> bool:
        """Drop old turns if needed, and close the stream to resend the Init. True if it did."""
        shorter = slide_window(self._windowed, self._chat, prompt_tokens, limit)
        if shorter is self._windowed:
            return False
        sent = dict(zip(self._windowed.window, self._chat.messages, strict=True))
        self._chat.messages = [sent[i] for i in shorter.window]
        self._windowed = shorter
        self._discard_stream()
        return True

    def _report_dropped(self) -> None:
        dropped = self._windowed.dropped[len(self._prompted.dropped) :]
        if dropped and self._on_dropped:
            self._deliver(self._on_dropped, copy.deepcopy(dropped))

    def _partial_answer(self) -> PlainMessage:
        # The accumulator returns its result for any chunk with a usage, so pass it an empty one.
        completion = self._received.add(ChatCompletionChunk("", 0, "", [], self.usage))
        assert isinstance(completion, ChatCompletion)
        message = completion.choices[0].message
        message.tool_calls = [*filter(_has_complete_arguments, message.tool_calls or ())] or None
        if not message.tool_calls:
            message.content = message.content or ""
        return message.model_dump()


class DurableTurn(DurableCall, Turn):
    """A turn whose history names its answer until that has ended, so it can be picked up."""

    def __init__(self, *arguments: Any, has_reader: bool = True, **options: Any) -> None:
        """Without a reader, a failure goes to the log."""
        super().__init__(*arguments, **options)
        self._has_reader, self._answer_ended = has_reader, False

    def current_history(self) -> History:
        history = super().current_history()
        if self.final_history or self._answer_ended or not self._request_sent:
            return history
        start = self._prompted.messages[-1] if self._continues else {}
        offsets = (len(start.get(key) or "") for key in _TEXT_KEYS)
        pending = PendingAnswer(self._chat.durable or "", self.answer_id or self.uuid, *offsets)
        return replace(history, pending_answer=pending)

    def finish_if_abandoned(self) -> History | None:
        if self._cancel_requested or self._suspended:
            self.end()
        return self.final_history

    def _on_chunks(self, chunks: list[Chunk]) -> None:
        self._answer_ended = any(chunk.usage for chunk in chunks)
        super()._on_chunks(chunks)

    def _set_final_history(self, error: StokerError | None) -> None:
        """These errors end only the reading, and the answer goes on."""
        if isinstance(error, AbortedError | RequestTimeoutError | WorkerUnavailableError):
            error = None if self.answer_id else error
        if error and not self._has_reader and not self.final_history:
            log.warning("The conversation keeps the part of its answer that was saved: %s", error)
        self._answer_ended |= error is not None
        super()._set_final_history(error)


def _joined(start: PlainMessage, rest: PlainMessage) -> PlainMessage:
    texts = {key: (start.get(key) or "") + (rest.get(key) or "") for key in _TEXT_KEYS}
    return start | rest | {key: text for key, text in texts.items() if text}


def _has_complete_arguments(call: ToolCall) -> bool:
    with suppress(msgspec.DecodeError):
        return isinstance(msgspec.json.decode(call.function.arguments), dict)
    return False


_MESSAGE_OVERHEAD_BYTES = 16
_IMAGE_BYTES = 1000  # A fixed estimate, as a URL's length does not predict its tokens.


def slide_window(
    history: History, body: ChatCompletionRequest, prompt_tokens: int, limit: int
) -> History:
    """Drop the oldest turns if the prompt leaves too little room for the answer.

    Only the whole prompt's token count is known, so each turn's share is estimated from its size in
    bytes. The worker counts the shorter prompt, and if that is still too long, the window slides
    again.
    """
    answer_tokens = body.max_completion_tokens or body.max_tokens or limit // 4
    budget = limit - min(answer_tokens, limit // 2)
    starts = [i for i in history.turn_starts if i > history.window_start]
    if prompt_tokens <= budget or not starts:
        return history

    sizes = dict(zip(history.window, map(_estimate_bytes, body.messages), strict=True))
    tools = len(msgspec.msgpack.encode(body.tools))
    capacity = (sum(sizes.values()) + tools) * budget / prompt_tokens - tools
    shortest = history.with_window_start(starts[-1])
    needed = shortest.window.keys()
    # Each slide invalidates the prefix cache. To slide less often, fill only half of the room that
    # is available for earlier turns.
    room = (capacity - sum(sizes[i] for i in needed)) / 2
    earlier = [i for i in sizes if i not in needed]
    for i in reversed(earlier):
        if (room := room - sizes[i]) < 0 or i == earlier[0]:
            return history.with_window_start(next(start for start in starts if start > i))
    return history


def _estimate_bytes(message: Message) -> int:
    parts = message.content if isinstance(message.content, list) else []
    images = sum(not isinstance(each, TextPart) for each in parts)
    texts = [each.text for each in parts if isinstance(each, TextPart)]
    texts += [message.content] if isinstance(message.content, str) else []
    texts += [call.function.name + call.function.arguments for call in message.tool_calls]
    return _MESSAGE_OVERHEAD_BYTES + len("".join(texts).encode()) + images * _IMAGE_BYTES
