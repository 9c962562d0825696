"""One call on a thread of its own, and the events that it leaves for the UI thread.

A chore holds no widget and no slot. If it did, its thread might be the one to destroy them.

Gathers a stream's chunks into batches, by count or by interval. It reads no clock.

What each kind of job does on its chore's thread, where it may block.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stoker.api.client import Client
from stoker.api.conversation import Content, Conversation
from stoker.api.keywords import Messages
from stoker.api.streams import Stream
from stoker.core.arguments import ModelName
from stoker.core.cancellation import CancelScope
from stoker.core.generation import Token, tokens_in
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import ChatCompletionChunk
from stoker_protocol.errors import AbortedError, InvalidRequestError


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


ENDINGS = ("finished", "failed")


class BackgroundTask:
    def __init__(self, work: Callable[["BackgroundTask"], object]) -> None:
        self.batcher = Batcher()
        self.launched = False
        self.makes_way = False
        """Whether the next in line may be launched."""
        self._work = work
        self._news: deque[Event | ChatCompletionChunk] = deque()
        self._ready: deque[Event] = deque()
        self._stopped = False
        self._interrupt: Callable[[], object] = lambda: None

    # These run on the UI thread.

    def launch(self) -> None:
        self.launched = True
        threading.Thread(target=self._run, name="stoker-gui", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        if self.launched:
            self._interrupt()
        else:
            self.abort()

    def take(self, now: float) -> Event | None:
        while self._news and not self._ready:
            news = self._news.popleft()
            if isinstance(news, Event):
                self._ready += self.batcher.flush(now) if news.signal in ENDINGS else ()
                self._ready.append(news)
            else:
                self.batcher.add(news)
                self._ready += self.batcher.flush(now) if self.batcher.full else ()
        if not self._ready and self.batcher.is_due(now):
            self._ready += self.batcher.flush(now)
        return self._ready.popleft() if self._ready else None

    # Any thread may call these.

    def post(self, signal: str, *arguments: object) -> None:
        self._news.append(Event(signal, arguments))

    def post_chunk(self, chunk: ChatCompletionChunk) -> None:
        self._news.append(chunk)

    def abort(self) -> None:
        self._end("failed", AbortedError("The call was stopped"))

    def stops_with(self, interrupt: Callable[[], object]) -> None:
        """Each side writes before it reads, so a `stop` at this moment is repeated, not lost."""
        self._interrupt = interrupt
        if self._stopped:
            interrupt()

    def _run(self) -> None:
        try:
            self._end("finished", self._work(self))
        except BaseException as error:  # Even `sys.exit()` must not leave a job without an end.
            self._end("failed", error)

    def _end(self, signal: str, outcome: object) -> None:
        self.makes_way = True
        self.post(signal, outcome)


def load(
    client: Client, model: ModelName, options: dict[str, Any], chore: BackgroundTask
) -> object:
    _refuse_reserved(options)
    timeout = options.pop("timeout", None)
    # `client.reload` gives no way to stop one load alone.
    factory = client._factory
    call = factory.reload(model, options, partial(chore.post, "progress"), timeout)
    chore.stops_with(partial(factory.interrupt_generate, call.uuid))
    return call.wait()


def chat(
    client: Client,
    history: Messages | Conversation,
    content: Content | None,
    keywords: dict[str, Any],
    chore: BackgroundTask,
) -> object:
    _refuse_reserved(keywords)
    chore.batcher = Batcher(keywords.pop("batch_tokens"), keywords.pop("batch_seconds"))
    keywords["on_progress"] = partial(chore.post, "progress")
    fold, answer = ChunkAccumulator(), None
    with _open_stream(client, history, content, keywords) as stream:
        chore.stops_with(stream.interrupt)
        chore.makes_way = True
        for chunk in stream:
            chore.post_chunk(chunk)
            answer = fold.add(chunk)
    return answer


def run(
    function: Callable[..., object],
    arguments: tuple[object, ...],
    keywords: dict[str, Any],
    hooks: list[str],
    chore: BackgroundTask,
) -> object:
    scope = CancelScope()

    def stop() -> None:
        chore.abort()  # The job ends now, even if the function is busy outside any client call.
        scope.cancel()

    chore.stops_with(stop)
    callbacks = {name: partial(chore.post, name) for name in hooks}
    return scope.run(lambda: function(*arguments, **keywords, **callbacks))


def _open_stream(
    client: Client,
    history: Messages | Conversation,
    content: Content | None,
    keywords: dict[str, Any],
) -> Stream[ChatCompletionChunk]:
    if not isinstance(history, Conversation):
        if content is not None:
            message = "`content` needs a conversation. With plain messages, make it the last one."
            raise InvalidRequestError(message, param="content")
        return client.chat.completions.create(messages=history, stream=True, **keywords)
    if content is None and "tool_results" not in keywords:
        return history.regenerate(stream=True, **keywords)
    return history.stream(content, **keywords)


def _refuse_reserved(keywords: dict[str, Any]) -> None:
    for name in ("on_token", "on_progress", "stream"):
        if name in keywords:
            message = f"A job sets `{name}` itself, and reports through its signals"
            raise InvalidRequestError(message, param=name)
