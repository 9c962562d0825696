"""Gathers a stream's chunks into batches, by count or by interval. It reads no clock."""

import math
from typing import NamedTuple

from stoker.core.generation import Token, tokens_in
from stoker_protocol.completions import ChatCompletionChunk
from stoker_protocol.errors import InvalidRequestError


class Event(NamedTuple):
    signal: str
    arguments: tuple[object, ...] = ()


class Batcher:
    def __init__(self, tokens: int | None = None, seconds: float | None = None) -> None:
        if tokens is not None and not (isinstance(tokens, int) and tokens > 0):
            message = f"`batch_tokens` must be a whole number above 0, not {tokens!r}"
            raise InvalidRequestError(message, param="batch_tokens")
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            message = f"`batch_seconds` must be 0 or more, not {seconds!r}"
            raise InvalidRequestError(message, param="batch_seconds")
        self._size = tokens or math.inf
        self._interval = seconds if seconds is not None else math.inf if tokens else 0.0
        self._last_flush = -math.inf
        self._tokens: list[Token] = []
        self._reasoning = self._text = ""

    def add(self, chunk: ChatCompletionChunk) -> None:
        self._tokens += tokens_in(chunk)
        for choice in chunk.choices:
            if choice.index == 0:
                self._reasoning += choice.delta.reasoning_content or ""
                self._text += choice.delta.content or ""

    @property
    def full(self) -> bool:
        return len(self._tokens) >= self._size

    def is_due(self, now: float) -> bool:
        """The interval runs from the last batch, so the first token does not wait for it."""
        waited = now - self._last_flush
        return bool(self._tokens) and self._interval < math.inf and waited >= self._interval

    def flush(self, now: float) -> list[Event]:
        batch = {"tokens": self._tokens, "reasoning": self._reasoning, "text": self._text}
        self._tokens, self._reasoning, self._text, self._last_flush = [], "", "", now
        return [Event(signal, (value,)) for signal, value in batch.items() if value]
