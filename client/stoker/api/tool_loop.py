"""The loop behind `act`: ask the model, run the functions that it calls, and ask again.

A function runs only once its round's answer is whole, and a worker that dies is replaced within
a round. So no crash can run one twice.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec

from stoker.api.typed_output import TypeAdapter
from stoker.core.arguments import plain_messages
from stoker.core.call import InterruptWatch
from stoker.core.cancellation import raise_if_cancelled
from stoker.core.logs import log
from stoker_protocol.completions import ChatCompletion, ToolCall
from stoker_protocol.errors import InvalidRequestError

ToolFunction = Callable[..., object]


@dataclass(frozen=True)
class Outcome:
    content: str
    """The last answer's text."""
    messages: list[dict[str, Any]]
    """The whole chat, with each call, each result and the last answer."""
    completion: ChatCompletion
    rounds: int
    """How many answers called functions."""
    limit_reached: bool
    """Whether the last answer was asked for with no tools, as `max_rounds` were used."""


class _Tool:
    def __init__(self, function: ToolFunction) -> None:
        if not callable(function) or not hasattr(function, "__name__"):
            message = f"`tools` takes named Python functions, not {function!r}"
            raise InvalidRequestError(message, param="tools")
        self.function, self.name = function, function.__name__
        self.shape = TypeAdapter(_arguments_of(function), "tools")
        schema = self.shape.schema
        parameters = schema["$defs"].pop(schema.pop("$ref").rpartition("/")[2])
        del parameters["title"]
        self.described = {
            "name": self.name,
            "description": inspect.getdoc(function),
            "parameters": parameters | (schema if schema["$defs"] else {}),
        }


@dataclass
class ToolInvocation:
    """One call to run. Whoever runs it sets `result`."""

    tool: _Tool
    call: ToolCall
    result: object = None

    def run(self) -> object:
        arguments = self.tool.shape.read(self.call.function.arguments)
        given = msgspec.structs.asdict(arguments).items()
        raise_if_cancelled()
        return self.tool.function(**{k: v for k, v in given if v is not msgspec.UNSET})

    def refuse_coroutine(self) -> None:
        if inspect.iscoroutine(self.result):
            self.result.close()
            message = f"The tool {self.tool.name} is async, so it needs `client.aio.act`"
            raise InvalidRequestError(message, param="tools")

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """The model hears of an exception, and can try something else."""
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
            text = msgspec.json.encode(text, enc_hook=_as_data).decode()
        return {"role": "tool", "tool_call_id": self.call.id, "content": text}


class ToolLoop:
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
        self._watch = watch
        self._tools = [*map(_Tool, functions)]
        self._messages: list[dict[str, Any]] = plain_messages(messages)
        self._max_rounds, self._rounds = max_rounds, 0
        self._limit_reached = False
        self._keywords = dict(keywords)
        self.outcome: Outcome | None = None

    @property
    def request(self) -> dict[str, Any]:
        tools = [{"type": "function", "function": each.described} for each in self._tools]
        request = self._keywords | {"messages": self._messages, "tools": tools, "stream": None}
        if self._rounds:  # A call that was required in every round would never let it answer.
            request["tool_choice"] = "auto" if self._rounds < self._max_rounds else "none"
        return request

    def errands(self, answer: ChatCompletion) -> Iterator[ToolInvocation]:
        """The answer's calls, until they are all run or the act is stopped."""
        choice = answer.choices[0]
        message = choice.message.model_dump()
        self._messages.append(message)
        self._limit_reached = self._rounds == self._max_rounds
        if choice.finish_reason != "tool_calls":
            return self._conclude(answer, message, calls_run=0)
        self._rounds += 1
        calls = choice.message.tool_calls or []
        for count, call in enumerate(calls):
            if self._is_stopped():
                return self._conclude(_as_aborted(answer), message, calls_run=count)
            tool = next(each for each in self._tools if each.name == call.function.name)
            yield (errand := ToolInvocation(tool, call))
            self._messages.append(errand.message)
        if self._is_stopped():
            self._conclude(_as_aborted(answer), message, calls_run=len(calls))

    def _is_stopped(self) -> bool:
        """An interrupt leads to an outcome. A cancelled scope or a closed client raises."""
        interrupted = self._watch.was_interrupted()
        raise_if_cancelled()
        return interrupted

    def _conclude(self, answer: ChatCompletion, message: dict[str, Any], calls_run: int) -> None:
        """Calls that were not run are removed, as a chat needs a result for each of its calls."""
        calls = message.pop("tool_calls", None)
        if calls_run:
            message["tool_calls"] = calls[:calls_run]
        text = message["content"] = answer.choices[0].message.content or ""
        self.outcome = Outcome(text, self._messages, answer, self._rounds, self._limit_reached)


def _as_aborted(answer: ChatCompletion) -> ChatCompletion:
    choice = msgspec.structs.replace(answer.choices[0], finish_reason="abort")
    return msgspec.structs.replace(answer, choices=[choice])


def _arguments_of(function: ToolFunction) -> type[msgspec.Struct]:
    """The function keeps its own defaults, so an argument that is left out stays unset."""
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


def _as_data(value: Any) -> object:
    return value.model_dump() if hasattr(value, "model_dump") else str(value)
