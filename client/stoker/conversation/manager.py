"""Keeps a conversation's history and starts its turns, on the app's threads. Both faces use it.

The keeper of an async conversation, which encodes images off the caller's event loop.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar, get_args

from stoker.config.paths import StrPath
from stoker.conversation.history import History, load_history, save_history, without_own_keys
from stoker.conversation.turn import OnDropped, Turn
from stoker.core.arguments import plain
from stoker.core.async_support import on_thread
from stoker.core.call import InterruptWatch, LocalCall
from stoker.core.call_factory import CallFactory
from stoker.core.generation import GenerationCall
from stoker.core.images import encode_images, find_images
from stoker_protocol.errors import InvalidRequestError, StokerError
from stoker_protocol.requests import ChatCompletionRequest

T = TypeVar("T")

Overflow = Literal["error", "slide"]

_HOOKS = ("on_token", "on_progress")


class ConversationManager:
    def __init__(
        self,
        factory: CallFactory,
        history: History,
        overflow: Overflow,
        on_dropped: OnDropped | None,
        defaults: Mapping[str, Any],
        bridge: Callable[[Any], Any] = lambda callback: callback,
    ) -> None:
        """`bridge` wraps each callback as a turn starts, when the app's event loop is known."""
        if overflow not in get_args(Overflow):
            message = f"`overflow` must be 'error' or 'slide', not {overflow!r}"
            raise InvalidRequestError(message, param="overflow")
        if on_dropped is not None and not callable(on_dropped):
            raise InvalidRequestError("`on_dropped` must be a function", param="on_dropped")
        _refuse_misfits(defaults)
        self.connection = factory.connection
        self._factory = factory
        self._slides = overflow == "slide"
        self._on_dropped = on_dropped
        # A copy, since `tools` may be an iterator that one turn would use up.
        self._defaults = {k: v if k in _HOOKS else plain(v) for k, v in defaults.items()}
        self._bridge = bridge
        self._latest: History | Turn = history
        self._changing = threading.Lock()

    @property
    def history(self) -> History:
        latest = self._latest
        if isinstance(latest, History):
            return latest
        return latest.outcome or self._on_io_thread(latest.so_far)

    def send(
        self,
        content: object,
        tool_results: Mapping[str, object] | None,
        stream: bool,
        keywords: Mapping[str, Any],
    ) -> GenerationCall:
        with self._between_turns() as history:
            return self._start(history, history.asking(content, tool_results), stream, keywords)

    def regenerate(self, stream: bool, keywords: Mapping[str, Any]) -> GenerationCall:
        with self._between_turns() as history:
            return self._start(history, history.unanswered(), stream, keywords)

    def edit(self, index: int, content: object) -> None:
        with self._between_turns() as history:
            self._latest = history.edited(index, content)

    def replace(self, history: History) -> None:
        with self._between_turns():
            self._latest = history

    def save(self, path: StrPath) -> None:
        save_history(self.history, path)

    def load(self, path: StrPath) -> None:
        saved = load_history(path)
        self.replace(saved if self._slides else saved.starting_at(0))

    def _start(
        self, before: History, asked: History, stream: bool, keywords: Mapping[str, Any]
    ) -> GenerationCall:
        _refuse_misfits(keywords)
        request = {**self._defaults, **keywords}
        request |= {name: self._bridge(request.get(name)) for name in _HOOKS}
        request |= {"messages": [*map(without_own_keys, asked.window.values())], "stream": stream}
        on_dropped = self._bridge(self._on_dropped)
        make = partial(Turn, before=before, asked=asked, slides=self._slides, on_dropped=on_dropped)
        turn = self._factory.generate(ChatCompletionRequest, request, make)
        assert isinstance(turn, Turn)
        self._latest = turn
        return turn

    @contextmanager
    def _between_turns(self) -> Iterator[History]:
        with self._changing:
            latest = self._latest
            if isinstance(latest, History):
                yield latest
            elif outcome := latest.outcome or self._on_io_thread(latest.give_way):
                yield outcome
            else:
                raise InvalidRequestError(
                    "The conversation is still answering."
                    " Read its stream to the end, interrupt it or close it first."
                )

    def _on_io_thread(self, function: Callable[[], T]) -> T:
        """This runs after any close or interrupt that the app has made, and waits for no worker."""
        self.connection.submit(call := LocalCall(self.connection, function))
        try:
            return call.results.get()
        except StokerError:  # The client is closed, and its thread has gone.
            return function()


def _refuse_misfits(keywords: Mapping[str, Any]) -> None:
    extra = keywords.get("extra_body")
    for given in (keywords, extra if isinstance(extra, Mapping) else {}):
        if given.get("n") not in (None, 1):
            raise InvalidRequestError("A conversation keeps one answer, so `n` is 1", param="n")
        for name in ("messages", "stream"):
            if name in given:
                raise InvalidRequestError(f"A conversation sets `{name}` itself", param=name)


class AsyncConversationManager:
    """Wraps a manager. A change with images is made on a thread, and later calls wait for it."""

    def __init__(
        self, manager: ConversationManager, system: str | None, messages: Iterable[object] | None
    ) -> None:
        self.connection = manager.connection
        self._manager = manager
        self._changes = _ChangeQueue()
        self._has_begun = False
        listed, has_images = find_images(messages)

        def begin() -> None:
            manager.replace(History.of(system, listed))
            self._has_begun = True

        self._changes.apply(begin, slow=has_images)

    @property
    def history(self) -> History:
        self._changes.wait()
        return self._begun().history

    async def ready(self) -> ConversationManager:
        """The keeper, once every earlier change has been made."""
        await self._changes
        return self._begun()

    async def send(
        self,
        content: object,
        tool_results: Mapping[str, object] | None,
        stream: bool,
        keywords: Mapping[str, Any],
    ) -> GenerationCall:
        with InterruptWatch(self.connection) as watch:
            messages, has_images = find_images([{"content": content}])
            if has_images:
                messages = await on_thread(partial(encode_images, messages))
            send = partial((await self.ready()).send, messages[0]["content"], tool_results)
            return watch.start(partial(send, stream, keywords))

    async def regenerate(self, stream: bool, keywords: Mapping[str, Any]) -> GenerationCall:
        with InterruptWatch(self.connection) as watch:
            return watch.start(partial((await self.ready()).regenerate, stream, keywords))

    def edit(self, index: int, content: object) -> Awaitable[None]:
        [message], has_images = find_images([{"content": content}])
        self._changes.apply(partial(self._manager.edit, index, message["content"]), slow=has_images)
        return self._changes

    def _begun(self) -> ConversationManager:
        if not self._has_begun:
            reason = "The conversation's first messages were refused. Begin another."
            raise InvalidRequestError(reason, param="messages")
        return self._manager


class _ChangeQueue:
    """Applies changes in order. Whoever next waits for a change that failed gets its error."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "stoker-images")
        self._futures: deque[Future[None]] = deque()

    def apply(self, change: Callable[[], None], *, slow: bool) -> None:
        """A quick change with none running before it is made at once, and raises here."""
        if slow or self._running():
            self._futures.append(self._executor.submit(change))
        else:
            self.wait()
            change()

    def wait(self) -> None:
        for future in list(self._futures):
            error = future.exception()
            with suppress(ValueError):  # Another thread has waited for it too.
                self._futures.remove(future)
            if error:
                raise error

    def __await__(self) -> Generator[Any, None, None]:
        while running := self._running():
            yield from on_thread(running[-1].exception).__await__()
        self.wait()

    def _running(self) -> list[Future[None]]:
        return [each for each in list(self._futures) if not each.done()]
