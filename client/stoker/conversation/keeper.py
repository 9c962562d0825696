"""Keeps a conversation's history and starts its turns, on the app's threads. Both faces use it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypeVar, get_args

from stoker.config.paths import StrPath
from stoker.conversation import file
from stoker.conversation.history import History, without_own_keys
from stoker.conversation.turn import OnDropped, Turn
from stoker.core.arguments import plain
from stoker.core.call import Lookup
from stoker.core.call_factory import CallFactory
from stoker.core.generation import GenerationCall
from stoker_protocol.errors import InvalidRequestError, StokerError
from stoker_protocol.requests import ChatCompletionRequest

T = TypeVar("T")

Overflow = Literal["error", "slide"]

_HOOKS = ("on_token", "on_progress")


class Keeper:
    def __init__(
        self,
        desk: CallFactory,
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
        self.connection = desk.connection
        self._desk = desk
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
        file.write(self.history, path)

    def load(self, path: StrPath) -> None:
        saved = file.read(path)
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
        turn = self._desk.generate(ChatCompletionRequest, request, make)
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
        self.connection.submit(call := Lookup(self.connection, function))
        try:
            return call.mailbox.get()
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
