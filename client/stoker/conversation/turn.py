"""A generation that answers a history, and knows at every moment what that history has become.

It belongs to the I/O thread, so the history is right whether or not anyone reads the answer.

Chooses how far the window slides when the context fills.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from stoker.conversation.history import History, PlainMessage
from stoker.core.call import CallConnection
from stoker.core.channels import CallbackThread
from stoker.core.generation import GenerationCall
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import ChatCompletion, ChatCompletionChunk, Chunk, ToolCall
from stoker_protocol.errors import ContextWindowSizeExceededError, StokerError
from stoker_protocol.requests import ChatCompletionRequest, Message, TextPart
from stoker_protocol.results import StreamInfo

OnDropped = Callable[[list[PlainMessage]], object]


class Turn(GenerationCall):
    def __init__(
        self,
        connection: CallConnection,
        body: ChatCompletionRequest,
        *,
        before: History,
        asked: History,
        slides: bool,
        on_dropped: OnDropped | None,
        **options: Any,
    ) -> None:
        """`body` holds the window of `asked`. A turn that is refused goes back to `before`."""
        super().__init__(connection, body, **options)
        self.outcome: History | None = None
        """Set once, before the caller hears of the end. Any thread may read it."""
        self._chat = body
        self._before = before
        self._asked = self._fitted = asked
        self._may_slide = slides
        self._on_dropped = on_dropped
        self._received = ChunkAccumulator()
        self._has_token = False
        if slides and on_dropped and not self._callbacks:
            self._callbacks = CallbackThread(self._nudge)

    def so_far(self) -> History:
        if self.outcome:
            return self.outcome
        if self._has_token:
            return self._fitted.adding(self._answer())
        if len(self._asked.messages) < len(self._before.messages):
            return self._before  # An answer is not given up until there is another.
        # Many templates refuse two user messages in a row.
        return self._asked.adding({"role": "assistant", "content": ""})

    def give_way(self) -> History | None:
        """End now if the app has interrupted it or left its loop, as the app wants to move on."""
        if not self.outcome and (self._interrupted or self._suspended):
            self._abort()
        return self.outcome

    def on_return(self, content: object) -> None:
        if self._may_slide and not self._interrupted:
            accepted = msgspec.convert(content, StreamInfo)
            if self._slide(accepted.prompt_tokens, accepted.context_size):
                return
        self._may_slide = False  # A replay needs the prompt that the answer began with.
        super().on_return(content)

    def on_throw(self, error: StokerError) -> None:
        if self._may_slide and isinstance(error, ContextWindowSizeExceededError):
            if self._interrupted:
                return self._abort()
            if self._slide(error.details["prompt_tokens"], error.details["limit"]):
                return
        super().on_throw(error)

    def end(self, error: StokerError | None = None) -> None:
        self._conclude(error)
        super().end(error)

    def abandon(self, error: StokerError | None = None) -> None:
        self._conclude(error)
        super().abandon(error)

    def _on_chunks(self, chunks: list[Chunk]) -> None:
        if not self._has_token and any(each.tokens for c in chunks for each in c.choices):
            self._has_token = True
            self._report_dropped()
        for chunk in chunks:
            if self._received.add(chunk):
                self._conclude(None)
        super()._on_chunks(chunks)

    def _conclude(self, error: StokerError | None) -> None:
        if not self.outcome:
            self.outcome = self._before if error and not self._has_token else self.so_far()

    def _slide(self, prompt_tokens: int, limit: int) -> bool:
        """If turns must go and can, close the worker's stream, so that Init is sent again."""
        shorter = slid(self._fitted, self._chat, prompt_tokens, limit)
        if shorter is self._fitted:
            return False
        sent = dict(zip(self._fitted.window, self._chat.messages, strict=True))
        self._chat.messages = [sent[at] for at in shorter.window]
        self._fitted = shorter
        self._release()
        return True

    def _report_dropped(self) -> None:
        dropped = self._fitted.dropped[len(self._asked.dropped) :]
        if dropped and self._on_dropped:
            self._deliver(self._on_dropped, copy.deepcopy(dropped))

    def _answer(self) -> PlainMessage:
        # A fold gives its whole for any chunk with a usage, and an empty one adds nothing to it.
        whole = self._received.add(ChatCompletionChunk("", 0, "", [], self.usage))
        assert isinstance(whole, ChatCompletion)
        message = whole.choices[0].message
        message.tool_calls = [*filter(_is_finished, message.tool_calls or ())] or None
        if not message.tool_calls:
            message.content = message.content or ""
        return message.model_dump()


def _is_finished(call: ToolCall) -> bool:
    with suppress(msgspec.DecodeError):
        return isinstance(msgspec.json.decode(call.function.arguments), dict)
    return False


_BYTES_AROUND_A_MESSAGE = 16
_BYTES_FOR_AN_IMAGE = 1000  # The length of its URL says nothing of its tokens.


def slid(history: History, body: ChatCompletionRequest, prompt_tokens: int, limit: int) -> History:
    """Drop the oldest turns if the prompt leaves too little room for the answer.

    Only the whole prompt's tokens are known, so a turn's share is judged by its size. The worker
    counts the shorter prompt, and if that is still too long, the window slides again.
    """
    wanted = body.max_completion_tokens or body.max_tokens or limit // 4
    budget = limit - min(wanted, limit // 2)
    starts = [at for at in history.turn_starts if at > history.window_start]
    if prompt_tokens <= budget or not starts:
        return history

    sizes = dict(zip(history.window, map(_size, body.messages), strict=True))
    tools = len(msgspec.msgpack.encode(body.tools))
    capacity = (sum(sizes.values()) + tools) * budget / prompt_tokens - tools
    shortest = history.starting_at(starts[-1])
    needed = shortest.window.keys()
    # Every slide costs the prefix cache, so half of the room for earlier turns is left free.
    room = (capacity - sum(sizes[at] for at in needed)) / 2
    earlier = [at for at in sizes if at not in needed]
    for at in reversed(earlier):
        if (room := room - sizes[at]) < 0 or at == earlier[0]:
            return history.starting_at(next(start for start in starts if start > at))
    return history


def _size(message: Message) -> int:
    parts = message.content if isinstance(message.content, list) else []
    images = sum(not isinstance(each, TextPart) for each in parts)
    texts = [each.text for each in parts if isinstance(each, TextPart)]
    texts += [message.content] if isinstance(message.content, str) else []
    texts += [call.function.name + call.function.arguments for call in message.tool_calls]
    return _BYTES_AROUND_A_MESSAGE + len("".join(texts).encode()) + images * _BYTES_FOR_AN_IMAGE
