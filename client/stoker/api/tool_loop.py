"""The loop behind `act`: ask the model, run the tools that it calls, and ask again.

A tool runs only after its round's answer is complete, and crash recovery happens within a round. So
a worker crash can never make a tool run twice.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec

from stoker.api.typed_output import TypeAdapter
from stoker.core.arguments import to_plain_messages
from stoker.core.call import InterruptWatch
from stoker.core.cancellation import raise_if_cancelled
from stoker.core.logs import log
from stoker_protocol.completions import ChatCompletion, ToolCall
from stoker_protocol.errors import InvalidRequestError

ToolFunction = Callable[..., object]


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


class _Tool:
    """A Python function, with the tool definition that is derived from its signature."""

    def __init__(self, function: ToolFunction) -> None:
        if not callable(function) or not hasattr(function, "__name__"):
            message = f"`tools` takes named Python functions, not {function!r}"
            raise InvalidRequestError(message, param="tools")
        self.function, self.name = function, function.__name__
        self.adapter = TypeAdapter(_arguments_of(function), "tools")
        schema = self.adapter.schema
        parameters = schema["$defs"].pop(schema.pop("$ref").rpartition("/")[2])
        del parameters["title"]
        self.definition = {
            "name": self.name,
            "description": inspect.getdoc(function),
            "parameters": parameters | (schema if schema["$defs"] else {}),
        }


@dataclass
class ToolInvocation:
    """One tool call from the model. The code that runs it sets `result`."""

    tool: _Tool
    call: ToolCall
    result: object = None

    def run(self) -> object:
        arguments = self.tool.adapter.read(self.call.function.arguments)
        given = msgspec.structs.asdict(arguments).items()
        raise_if_cancelled()
        return self.tool.function(**{k: v for k, v in given if v is not msgspec.UNSET})

    def reject_coroutine(self) -> None:
        if inspect.iscoroutine(self.result):
            self.result.close()
            message = f"The tool {self.tool.name} is async, so it needs `client.aio.act`"
            raise InvalidRequestError(message, param="tools")

    @contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Make a tool's exception its result, so that the model can try something else."""
        try:
            yield
        except Exception as cause:
            raise_if_cancelled()  # A tool that was cancelled has not failed.
            log.warning("The tool %s raised", self.tool.name, exc_info=True)
            self.result = f"Error: {type(cause).__name__}: {cause}"

    @property
    def message(self) -> dict[str, Any]:
        text = self.result
        if not isinstance(text, str):
            text = msgspec.json.encode(text, enc_hook=_encode_hook).decode()
        return {"role": "tool", "tool_call_id": self.call.id, "content": text}


class ToolLoop:
    """The state of one `act`. The blocking and async clients each drive it in their own loop."""

    def __init__(
        self,
        watch: InterruptWatch,
        messages: Iterable[object],
        functions: Iterable[ToolFunction],
        max_rounds: int,
        keywords: Mapping[str, Any],
    ) -> None:
        if not isinstance(max_rounds, int) or max_rounds < 1:
            raise InvalidRequestError("`max_rounds` must be 1 or more", param="max_rounds")
        if keywords.get("stream") or keywords.get("n") not in (None, 1):
            raise InvalidRequestError("`act` follows one answer, which `on_token` can watch")
        if keywords.get("durable"):
            message = "`act` runs tools in this process, so it cannot be `durable`"
            raise InvalidRequestError(message, param="durable")
        self._watch = watch
        self._tools = [*map(_Tool, functions)]
        self._messages: list[dict[str, Any]] = to_plain_messages(messages)
        self._max_rounds, self._rounds = max_rounds, 0
        self._limit_reached = False
        self._keywords = dict(keywords)
        self.outcome: Outcome | None = None

    @property
    def request(self) -> dict[str, Any]:
        tools = [{"type": "function", "function": each.definition} for each in self._tools]
        request = self._keywords | {"messages": self._messages, "tools": tools, "stream": None}
        # Force a tool call only in the first round, or the model could never give its final answer.
        if self._rounds:
            request["tool_choice"] = "auto" if self._rounds < self._max_rounds else "none"
        return request

    def invocations(self, answer: ChatCompletion) -> Iterator[ToolInvocation]:
        """Yield the answer's tool calls, and record each result. It may set `outcome`."""
        choice = answer.choices[0]
        message = choice.message.model_dump()
        self._messages.append(message)
        self._limit_reached = self._rounds == self._max_rounds
        if choice.finish_reason != "tool_calls":
            return self._finish(answer, message, calls_run=0)
        self._rounds += 1
        calls = choice.message.tool_calls or []
        for count, call in enumerate(calls):
            if self._was_interrupted():
                return self._finish(_as_aborted(answer), message, calls_run=count)
            tool = next(each for each in self._tools if each.name == call.function.name)
            yield (invocation := ToolInvocation(tool, call))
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


def _arguments_of(function: ToolFunction) -> type[msgspec.Struct]:
    """Build a Struct of a tool's parameters. Omitted ones are UNSET, so its own defaults apply."""
    try:
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters.values()
    except (NameError, TypeError, ValueError) as cause:
        message = f"The signature of the tool {function.__name__} cannot be read: {cause}"
        raise InvalidRequestError(message, param="tools") from None
    fields: list[Any] = []
    for each in parameters:
        if each.kind is each.POSITIONAL_ONLY:
            message = f"The tool {function.__name__} must take `{each.name}` by name"
            raise InvalidRequestError(message, param="tools")
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            default = () if each.default is each.empty else (msgspec.UNSET,)
            fields.append((each.name, hints.get(each.name, Any), *default))
    return msgspec.defstruct("_Arguments", fields, kw_only=True)


def _encode_hook(value: Any) -> object:
    return value.model_dump() if hasattr(value, "model_dump") else str(value)
