"""Runs each GUI job on its own thread, and queues its events for the UI thread.

The work is `load`, `pull`, `chat`, `resume` or `run`. It runs on the task's thread, and may block.
A task must hold no widget or slot: if its thread dropped the last reference to one, the toolkit's
object would be destroyed off the UI thread.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from stoker.api.client import Client
from stoker.api.conversation import Content, Conversation
from stoker.api.keywords import Messages
from stoker.api.streams import Stream
from stoker.core.arguments import ModelName
from stoker.core.cancellation import CancelScope
from stoker.core.generation import Token, tokens_in
from stoker.core.images import is_sequence
from stoker.structured.typed_output import Partial, is_type
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import ChatCompletionChunk
from stoker_protocol.errors import AbortedError, InvalidRequestError


class Event(NamedTuple):
    """The name of a signal to emit, and its arguments."""

    signal: str
    arguments: tuple[object, ...] = ()


class Batcher:
    """Groups a stream's tokens into batches, by count or by interval."""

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
        self._partial: Partial[Any] | None = None

    def add(self, chunk: ChatCompletionChunk | Partial[Any]) -> None:
        if isinstance(chunk, Partial):
            self._partial = chunk
            return
        self._tokens += tokens_in(chunk)
        for choice in chunk.choices:
            if choice.index == 0:
                self._reasoning += choice.delta.reasoning_content or ""
                self._text += choice.delta.content or ""

    @property
    def full(self) -> bool:
        return len(self._tokens) >= self._size

    def is_due(self, now: float) -> bool:
        """The interval is measured from the previous batch, so the first token is due at once."""
        waited = now - self._last_flush
        has_news = bool(self._tokens or self._partial)
        return has_news and self._interval < math.inf and waited >= self._interval

    def flush(self, now: float) -> list[Event]:
        batch = {
            "tokens": self._tokens,
            "reasoning": self._reasoning,
            "text": self._text,
            "partial": self._partial,
        }
        self._partial = None
        self._tokens, self._reasoning, self._text, self._last_flush = [], "", "", now
        return [Event(signal, (value,)) for signal, value in batch.items() if value]


FINAL_SIGNALS = ("finished", "failed")
_AFTER_TOKENS = (*FINAL_SIGNALS, "approve")


class BackgroundTask:
    """Runs one function on its own thread, and queues the events that it posts."""

    def __init__(self, work: Callable[["BackgroundTask"], object]) -> None:
        self.batcher = Batcher()
        self.launched = False
        self.next_may_start = False
        """Whether the bridge's next load or chat may be launched."""
        self._work = work
        self._posted: deque[Event | ChatCompletionChunk | Partial[Any]] = deque()
        self._ready: deque[Event] = deque()
        self.stopped = False
        self._interrupt: Callable[[], object] = lambda: None

    # Only the UI thread calls these methods.

    def launch(self) -> None:
        self.launched = True
        threading.Thread(target=self._run, name="stoker-gui", daemon=True).start()

    def stop(self) -> None:
        self.stopped = True
        if self.launched:
            self._interrupt()
        else:
            self.abort()

    def next_event(self, now: float) -> Event | None:
        """Return the next event, if any. Chunks are held back until their batch is complete."""
        while self._posted and not self._ready:
            item = self._posted.popleft()
            if isinstance(item, Event):
                self._ready += self.batcher.flush(now) if item.signal in _AFTER_TOKENS else ()
                self._ready.append(item)
            else:
                self.batcher.add(item)
                self._ready += self.batcher.flush(now) if self.batcher.full else ()
        if not self._ready and self.batcher.is_due(now):
            self._ready += self.batcher.flush(now)
        return self._ready.popleft() if self._ready else None

    # Any thread may call these methods.

    def post(self, signal: str, *arguments: object) -> None:
        self._posted.append(Event(signal, arguments))

    def post_chunk(self, chunk: ChatCompletionChunk | Partial[Any]) -> None:
        self._posted.append(chunk)

    def approve(self, name: str, arguments: dict[str, Any]) -> Future[Any]:
        """Stand in for the app's `approve`, which the UI thread calls."""
        self.post("approve", decision := Future[Any](), name, arguments)
        return decision

    def abort(self) -> None:
        self._post_final("failed", AbortedError("The call was stopped"))

    def set_interrupt(self, interrupt: Callable[[], object]) -> None:
        """Set the function that `stop` calls, and call it now if the task was already stopped.

        This method and `stop` each write before they read. If they race, `interrupt` may be called
        twice, but is never missed.
        """
        self._interrupt = interrupt
        if self.stopped:
            interrupt()

    def _run(self) -> None:
        try:
            self._post_final("finished", self._work(self))
        except BaseException as error:  # A job must end even if its work calls `sys.exit()`.
            self._post_final("failed", error)

    def _post_final(self, signal: str, outcome: object) -> None:
        self.next_may_start = True
        self.post(signal, outcome)


def load(client: Client, model: ModelName, options: dict[str, Any], task: BackgroundTask) -> object:
    _reject_reserved_keywords(options)
    timeout = options.pop("timeout", None)
    # Use the call factory, because `client.reload` does not expose the id that stops one load.
    factory = client._factory
    call = factory.reload(model, options, partial(task.post, "progress"), timeout)
    task.set_interrupt(partial(factory.interrupt_generate, call.uuid))
    return call.wait()


def pull(client: Client, model: ModelName, timeout: float | None, task: BackgroundTask) -> object:
    call = client._factory.pull_model(model, partial(task.post, "progress"), timeout)
    task.set_interrupt(partial(client._factory.interrupt_generate, call.uuid))
    return call.wait()


def chat(
    client: Client,
    history: Messages | Conversation,
    content: Content | None,
    keywords: dict[str, Any],
    asks_ui: bool,
    task: BackgroundTask,
) -> object:
    if asks_ui:
        keywords["approve"] = task.approve
    return _relay(partial(_open_stream, client, history, content), keywords, task)


def resume(conversation: Conversation, keywords: dict[str, Any], task: BackgroundTask) -> object:
    return _relay(lambda given: conversation.resume(**given), keywords, task)


def _relay(
    open_stream: Callable[[dict[str, Any]], Stream[ChatCompletionChunk]],
    keywords: dict[str, Any],
    task: BackgroundTask,
) -> object:
    """Post a stream's chunks, and return its last answer."""
    _reject_reserved_keywords(keywords)
    task.batcher = Batcher(keywords.pop("batch_tokens", None), keywords.pop("batch_seconds", None))
    keywords["on_progress"] = partial(task.post, "progress")
    with open_stream(keywords) as stream:
        task.set_interrupt(stream.interrupt)
        task.next_may_start = True
        return _post_chunks(stream, task)


def _post_chunks(stream: Stream[ChatCompletionChunk], task: BackgroundTask) -> object:
    # A job reports the chunks as well as the partial objects, so it runs the parser itself.
    parser, stream._parser = stream._parser, None
    accumulator, result = ChunkAccumulator(), None
    for chunk in stream:
        task.post_chunk(chunk)
        if parser is None:
            if answer := accumulator.add(chunk):  # Each round of tool calls is an answer.
                accumulator, result = ChunkAccumulator(), answer
        elif any(each.finish_reason == "abort" for each in chunk.choices):
            raise AbortedError("The answer was stopped before its object was complete")
        elif grown := parser.add(chunk):
            task.post_chunk(grown)
            result = grown.value if grown.done else None
    return result


def run(
    function: Callable[..., object],
    arguments: tuple[object, ...],
    keywords: dict[str, Any],
    callback_names: list[str],
    task: BackgroundTask,
) -> object:
    scope = CancelScope()

    def stop() -> None:
        task.abort()  # The job ends now, even if the function is busy outside any client call.
        scope.cancel()

    task.set_interrupt(stop)
    callbacks = {
        name: task.approve if name == "approve" else partial(task.post, name)
        for name in callback_names
    }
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
        if is_sequence(keywords.get("tools")):
            keywords["tools"] = list(keywords["tools"])
        if not _needs_conversation(keywords):
            return client.chat.completions.create(messages=history, stream=True, **keywords)
        history = client.conversation(messages=history)
    if (
        content is None
        and "tool_results" not in keywords
        and not keywords.get("continue_final_message")
    ):
        return history.regenerate(stream=True, **keywords)
    return history.stream(content, **keywords)


def _needs_conversation(keywords: dict[str, Any]) -> bool:
    """Whether a chat has keywords that a conversation takes, and `create` does not."""
    tools = keywords["tools"] if isinstance(keywords.get("tools"), list) else []
    has_python = any(map(callable, tools)) or is_type(keywords.get("response_format"))
    return has_python or bool(keywords.keys() & {"approve", "excerpts", "max_rounds"})


def _reject_reserved_keywords(keywords: dict[str, Any]) -> None:
    for name in ("on_token", "on_progress", "stream"):
        if name in keywords:
            message = f"A job sets `{name}` itself, and reports through its signals"
            raise InvalidRequestError(message, param=name)
