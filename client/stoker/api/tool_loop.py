"""The loop behind `act`: ask the model, run the tools that it calls, and ask again."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from stoker.core.arguments import to_plain_messages
from stoker.core.call import InterruptWatch
from stoker.core.cancellation import raise_if_cancelled
from stoker.structured.tools import ToolInvocation, Toolset
from stoker_protocol.completions import ChatCompletion
from stoker_protocol.errors import InvalidRequestError


@dataclass(frozen=True)
class Outcome:
    """The result of `act`."""

    content: str
    """The last answer's text."""
    messages: list[dict[str, Any]]
    """The whole chat, with each tool call, each result and the last answer."""
    completion: ChatCompletion
    rounds: int
    """The number of answers that called tools."""
    limit_reached: bool
    """Whether `max_rounds` was reached, so that the last answer was not allowed to call tools."""


class ToolLoop:
    """The state of one `act`. The blocking and async clients each drive it in their own loop."""

    def __init__(
        self,
        watch: InterruptWatch,
        messages: Iterable[object],
        tools: Toolset,
        keywords: Mapping[str, Any],
    ) -> None:
        if keywords.get("stream") or keywords.get("n") not in (None, 1):
            raise InvalidRequestError("`act` follows one answer, which `on_token` can watch")
        self._watch = watch
        self._tools = tools
        self._messages: list[dict[str, Any]] = to_plain_messages(messages)
        self._rounds = 0
        self._limit_reached = False
        self._keywords = dict(keywords)
        self.outcome: Outcome | None = None

    @property
    def request(self) -> dict[str, Any]:
        request = self._keywords | {"messages": self._messages, "stream": None}
        return self._tools.request(request, self._rounds)

    def invocations(self, answer: ChatCompletion) -> Iterator[ToolInvocation]:
        """Yield the answer's tool calls, and record each result. It may set `outcome`."""
        choice = answer.choices[0]
        message = choice.message.model_dump()
        self._messages.append(message)
        self._limit_reached = self._rounds == self._tools.max_rounds
        if choice.finish_reason != "tool_calls":
            return self._finish(answer, message, calls_run=0)
        self._rounds += 1
        calls = choice.message.tool_calls or []
        for count, call in enumerate(calls):
            invocation = self._tools.invocation(call, self._watch)
            if not self._was_interrupted():
                yield invocation
            if invocation.result is None:
                raise_if_cancelled()
                return self._finish(_as_aborted(answer), message, calls_run=count)
            self._messages.append(invocation.message)
        if self._was_interrupted():
            self._finish(_as_aborted(answer), message, calls_run=len(calls))

    def _was_interrupted(self) -> bool:
        """Return whether `act` was interrupted. Raises if it was cancelled or the client closed."""
        interrupted = self._watch.was_interrupted()
        raise_if_cancelled()
        return interrupted

    def _finish(self, answer: ChatCompletion, message: dict[str, Any], calls_run: int) -> None:
        """Set `outcome`. Calls that did not run are removed, since each call needs a result."""
        calls = message.pop("tool_calls", None)
        if calls_run:
            message["tool_calls"] = calls[:calls_run]
        text = message["content"] = answer.choices[0].message.content or ""
        self.outcome = Outcome(text, self._messages, answer, self._rounds, self._limit_reached)


def _as_aborted(answer: ChatCompletion) -> ChatCompletion:
    choice = msgspec.structs.replace(answer.choices[0], finish_reason="abort")
    return msgspec.structs.replace(answer, choices=[choice])
