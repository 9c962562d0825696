"""Keeps a conversation's history and starts its turns. It runs on the app's threads."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, get_args

from stoker.config.paths import StrPath
from stoker.conversation.history import (
    History,
    load_history,
    metadata_of,
    save_history,
    to_metadata,
)
from stoker.conversation.tool_turn import ToolTurn
from stoker.conversation.turn import DurableTurn, OnDropped, Turn
from stoker.core.arguments import to_plain
from stoker.core.call import LocalCall, new_id
from stoker.core.call_factory import CallFactory
from stoker.core.durable import describing_body
from stoker.core.generation import GenerationCall
from stoker.core.images import is_sequence
from stoker.structured.tools import MAX_ROUNDS, Toolset
from stoker.structured.typed_output import AnswerParser, is_type
from stoker_protocol.errors import InvalidRequestError, StokerError
from stoker_protocol.messages import AnswerParams, CancelAnswer
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.results import DurableAnswer

T = TypeVar("T")

AnyTurn = Turn | ToolTurn
Overflow = Literal["error", "slide"]

_CALLBACKS = ("on_token", "on_progress")
_SEND_KEYWORDS = ("tool_results", "continue_final_message")


class ConversationManager:
    """The logic behind `Conversation`: it holds the history, and allows one turn at a time."""

    def __init__(
        self,
        factory: CallFactory,
        history: History,
        overflow: Overflow,
        on_dropped: OnDropped | None,
        defaults: Mapping[str, Any],
        bridge: Callable[[Any], Any] = lambda callback: callback,
    ) -> None:
        """`bridge` wraps each callback when a turn starts, once the app's event loop is known."""
        if overflow not in get_args(Overflow):
            message = f"`overflow` must be 'error' or 'slide', not {overflow!r}"
            raise InvalidRequestError(message, param="overflow")
        if on_dropped is not None and not callable(on_dropped):
            raise InvalidRequestError("`on_dropped` must be a function", param="on_dropped")
        _reject_unsupported(defaults)
        self.connection = factory.connection
        self._factory = factory
        self._slides = overflow == "slide"
        self._on_dropped = on_dropped
        self.defaults = {name: _copied(name, value) for name, value in defaults.items()}
        self.metadata: dict[str, Any] = {}
        self._annotations: dict[int, dict[str, Any]] = {}
        """New message metadata by index. A turn may be running, so the next change merges it."""
        self._bridge = bridge
        self._latest: History | AnyTurn = history
        """The history, or the most recent turn, which provides the history."""
        self._unread: tuple[Turn, History] | None = None
        """The turn that `load` started, and the history that it loaded."""
        self._lock = threading.Lock()

    @property
    def history(self) -> History:
        latest = self._latest
        if not isinstance(latest, History):
            latest = latest.final_history or self._on_io_thread(latest.current_history)
        return latest.with_metadata(self._annotations)

    @property
    def pending_answer(self) -> str | None:
        pending = (self._unread_history() or self.history).pending_answer
        return pending.name if pending else None

    def send(self, content: object, stream: bool, keywords: Mapping[str, Any]) -> AnyTurn:
        keywords = dict(keywords)
        tool_results = keywords.pop("tool_results", None)
        continues = bool(keywords.pop("continue_final_message", None))
        if continues and (content is not None or tool_results is not None):
            message = "`continue_final_message` adds no message, so it takes no content or results"
            raise InvalidRequestError(message, param="continue_final_message")
        with self._between_turns() as history:
            prompted = (
                history.to_continue() if continues else history.with_input(content, tool_results)
            )
            return self._start(history, prompted, stream, keywords, continues=continues)

    def regenerate(self, stream: bool, keywords: Mapping[str, Any]) -> AnyTurn:
        for name in keywords.keys() & _SEND_KEYWORDS:
            raise InvalidRequestError(f"`{name}` belongs to `send` and `stream`", param=name)
        with self._between_turns() as history:
            return self._start(history, history.without_answer(), stream, keywords)

    def set_system(self, system: str | None) -> None:
        with self._between_turns() as history:
            self._latest = history.with_system(system)

    def annotate(self, index: int, metadata: object) -> None:
        with self._lock:
            index = self.history.position(index)
            merged = self._annotations.get(index, {}) | to_metadata(metadata)
            self._annotations = self._annotations | {index: merged}

    def edit(self, index: int, content: object) -> None:
        with self._between_turns() as history:
            self._latest = history.with_edit(index, content)
            self._cancel_pending(history)

    def resume(self, keywords: Mapping[str, Any]) -> GenerationCall:
        """Stream the pending answer from its start, in place of the turn that `load` started."""
        with self._lock:
            if self._unread and (loaded := self._unread_history()):
                self._unread[0].cancel()
                self._latest = loaded
        with self._between_turns() as history:
            options = {k: self.defaults[k] for k in ("timeout", *_CALLBACKS) if k in self.defaults}
            options |= keywords
            options |= {name: self._bridge(options.get(name)) for name in _CALLBACKS}
            return self._pick_up(history, options, stream=True)

    def replace(self, history: History) -> None:
        with self._between_turns():
            self._latest = history

    def save(self, path: StrPath) -> None:
        save_history(self.history, self.metadata, path)

    def load(self, path: StrPath) -> None:
        saved = load_history(path)
        with self._between_turns():
            self._latest = saved = saved if self._slides else saved.with_window_start(0)
            self.metadata = dict(metadata_of(saved.extra_keys))
            if saved.pending_answer:
                self._unread = (self._pick_up(saved, {}, stream=False), saved)

    def _unread_history(self) -> History | None:
        return self._unread[1] if self._unread and self._unread[0] is self._latest else None

    def _pick_up(self, history: History, keywords: Mapping[str, Any], *, stream: bool) -> Turn:
        if (pending := history.pending_answer) is None:
            raise InvalidRequestError("The conversation has no pending answer")
        body = describing_body(pending.name)
        body.stream = stream
        call_type = partial(
            DurableTurn,
            before=replace(history, pending_answer=None),
            prompted=history.before_pending(pending),
            continues=True,
            slides=False,
            on_dropped=None,
            has_reader=stream,
        )
        turn = self._factory.attach(body, pending.id, 0, keywords, call_type)
        assert isinstance(turn, Turn)
        self._latest = turn
        return turn

    def _cancel_pending(self, history: History) -> None:
        """The conversation has moved on, so nobody will read the rest of that answer."""
        if pending := history.pending_answer:
            request = partial(CancelAnswer, AnswerParams(pending.name, pending.id))
            # A new context keeps the call out of the turn's cancel scope and deferred start.
            Context().run(self._factory.ask, request, DurableAnswer, None)

    def _start(
        self,
        before: History,
        prompted: History,
        stream: bool,
        keywords: Mapping[str, Any],
        *,
        continues: bool = False,
    ) -> AnyTurn:
        _reject_unsupported(keywords)
        request = {**self.defaults, **keywords, "stream": stream}
        request |= {name: self._bridge(request.get(name)) for name in _CALLBACKS}
        prompted = prompted.with_excerpts(request.pop("excerpts", None))
        tools, parser = _pop_functions(request), None
        if is_type(request.get("response_format")):
            if request.get("tools") and not tools:
                message = "With a class as `response_format`, `tools` must be functions"
                raise InvalidRequestError(message, param="tools")
            parser = AnswerParser(request["response_format"])
            parser.start(prompted.messages[-1]["content"] if continues else "")
            request["response_format"] = parser.response_format
        if "durable" not in keywords and isinstance(prefix := request.get("durable"), str):
            request["durable"] = f"{prefix}/{new_id()}"  # Each turn needs a name of its own.
        start = partial(self._start_round, self._bridge(self._on_dropped))
        call: AnyTurn
        if tools is None:
            call = start(request, before, prompted, continues)
        else:

            def start_next(history: History, rounds: int) -> Turn:
                return start(tools.request(request, rounds), history.with_answer(), history, False)

            first = start(tools.request(request, 0), before, prompted, continues)
            self.connection.submit(call := ToolTurn(self.connection, first, tools, start_next))
        if parser:
            call.parser, call.finish = parser, parser.read
        self._latest = call
        self._cancel_pending(before)
        return call

    def _start_round(
        self,
        on_dropped: OnDropped | None,
        keywords: Mapping[str, Any],
        before: History,
        prompted: History,
        continues: bool,
    ) -> Turn:
        request = {"continue_final_message": continues, **keywords, "messages": prompted.prompt}
        call_type = partial(
            DurableTurn if request.get("durable") else Turn,
            before=before,
            prompted=prompted,
            slides=self._slides,
            on_dropped=on_dropped,
            continues=continues,
        )
        turn = self._factory.generate(ChatCompletionRequest, request, call_type)
        assert isinstance(turn, Turn)
        return turn

    @contextmanager
    def _between_turns(self) -> Iterator[History]:
        """Lock the conversation and yield its history. Raises if a turn is still running."""
        with self._lock:
            latest = self._latest
            if isinstance(latest, History):
                history: History | None = latest
            else:
                history = latest.final_history or self._on_io_thread(latest.finish_if_abandoned)
            if history is None:
                stream = "the stream of `resume()`" if self._unread_history() else "its stream"
                raise InvalidRequestError(
                    "The conversation is still answering."
                    f" Read {stream} to the end, interrupt it or close it first."
                )
            yield history.with_metadata(self._annotations)
            self._annotations = {}

    def _on_io_thread(self, function: Callable[[], T]) -> T:
        """Run `function` after any close or interrupt already posted. It needs no worker."""
        self.connection.submit(call := LocalCall(self.connection, function))
        try:
            return call.results.get()
        except StokerError:  # The client is closed, so there is no I/O thread to race with.
            return function()


def _copied(name: str, default: Any) -> Any:
    """Copy a default, since `tools` may be an iterator that the first turn would exhaust."""
    if name in ("excerpts", *_SEND_KEYWORDS):
        raise InvalidRequestError(f"`{name}` belongs to one turn", param=name)
    if name == "tools" and is_sequence(default):
        return [each if callable(each) else to_plain(each) for each in default]
    return default if callable(default) or is_type(default) else to_plain(default)


def _pop_functions(request: dict[str, Any]) -> Toolset | None:
    """Remove the keywords for running tools. Returns None unless the tools are functions."""
    approve, max_rounds = request.pop("approve", None), request.pop("max_rounds", MAX_ROUNDS)
    tools: Any = request.get("tools")
    if callable(tools):
        raise InvalidRequestError("`tools` must be a list, even of one function", param="tools")
    if not is_sequence(tools):
        return None
    request["tools"] = tools = list(tools)
    if any(map(callable, tools)):
        return Toolset(tools, approve, max_rounds)
    if tools and approve:
        raise InvalidRequestError("`approve` needs `tools` that are functions", param="approve")
    return None


def _reject_unsupported(keywords: Mapping[str, Any]) -> None:
    extra = keywords.get("extra_body")
    if isinstance(extra, Mapping) and "durable" in extra:
        raise InvalidRequestError("Give a conversation `durable` as a keyword", param="durable")
    for given in (keywords, extra if isinstance(extra, Mapping) else {}):
        if given.get("n") not in (None, 1):
            raise InvalidRequestError("A conversation keeps one answer, so `n` is 1", param="n")
        for name in ("messages", "stream"):
            if name in given:
                raise InvalidRequestError(f"A conversation sets `{name}` itself", param=name)
