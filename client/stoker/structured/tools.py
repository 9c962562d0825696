"""Python functions as tools: their definitions, and how a call is approved and run.

A tool runs only after its round's answer is complete, and crash recovery happens within a round. So
a worker crash can never make a tool run twice.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, get_type_hints

import msgspec

from stoker.core.arguments import check_callback
from stoker.core.async_support import run_tool
from stoker.core.call import InterruptWatch
from stoker.core.cancellation import join_scope, raise_if_cancelled
from stoker.core.channels import Channel
from stoker.core.logs import log
from stoker.structured.typed_output import TypeAdapter
from stoker_protocol.completions import ToolCall
from stoker_protocol.errors import InvalidRequestError

ToolFunction = Callable[..., object]
Decision = bool | str
"""True runs the call. False refuses it, and a string refuses it and tells the model why."""
Approve = Callable[[str, dict[str, Any]], Decision | Future[Any] | Awaitable[Decision]]

MAX_ROUNDS = 8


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


class Toolset:
    """The functions that one turn may call, and the limit on its rounds of calls."""

    def __init__(
        self, functions: Iterable[ToolFunction], approve: Approve | None, max_rounds: int
    ) -> None:
        if not isinstance(max_rounds, int) or max_rounds < 1:
            raise InvalidRequestError("`max_rounds` must be 1 or more", param="max_rounds")
        self._tools = [*map(_Tool, functions)]
        self._approve = check_callback("approve", approve)
        self.max_rounds = max_rounds

    def request(self, keywords: Mapping[str, Any], rounds: int) -> dict[str, Any]:
        """Return the keywords of the request that follows this many rounds of calls."""
        if keywords.get("durable"):
            message = "Functions run in this process, so an answer with them cannot be `durable`"
            raise InvalidRequestError(message, param="durable")
        tools = [{"type": "function", "function": each.definition} for each in self._tools]
        request = {**keywords, "tools": tools}
        # Force a tool call only in the first round, or the model could never give its final answer.
        if rounds:
            request["tool_choice"] = "auto" if rounds < self.max_rounds else "none"
        return request

    def invocation(self, call: ToolCall, watch: InterruptWatch) -> "ToolInvocation":
        tool = next(each for each in self._tools if each.name == call.function.name)
        return ToolInvocation(tool, call, self._approve, watch)


class ToolInvocation:
    """One tool call from the model: it is validated, then approved, and then run."""

    def __init__(
        self, tool: _Tool, call: ToolCall, approve: Approve | None, watch: InterruptWatch
    ) -> None:
        self.call = call
        self.result: str | None = None
        """What the model is to be told. It is None until the call is refused or starts."""
        self._tool, self._approve, self._watch = tool, approve, watch
        self._arguments: dict[str, Any] = {}

    @property
    def message(self) -> dict[str, Any]:
        return {"role": "tool", "tool_call_id": self.call.id, "content": self.result}

    def run(self) -> None:
        if not self._read_arguments():
            return
        decision = self._ask()
        _reject_coroutine(decision, "approve", "`approve`")
        while isinstance(decision, Future):
            self._wakeups(decision).get()
            decision = _outcome(decision)
        if self._may_run(decision):
            result = None
            with self._catching_errors():
                self._set_result(result := self._call())
            _reject_coroutine(result, "tools", f"The tool {self._tool.name}")

    async def run_async(self) -> None:
        """Like `run`. An async function is awaited, and any other runs on a thread."""
        if not self._read_arguments():
            return
        decision = await run_tool(self._ask) if self._approve else True
        while isinstance(decision, Future):
            await self._wakeups(decision).aget()
            decision = _outcome(decision)
        if self._may_run(decision):
            with self._catching_errors():
                self._set_result(await run_tool(self._call))

    def _read_arguments(self) -> bool:
        with self._catching_errors():
            given = msgspec.structs.asdict(self._tool.adapter.read(self.call.function.arguments))
            self._arguments = {k: v for k, v in given.items() if v is not msgspec.UNSET}
        return self.result is None

    def _ask(self) -> object:
        return self._approve(self._tool.name, dict(self._arguments)) if self._approve else True

    def _wakeups(self, decision: Future[Any]) -> Channel[None]:
        """Return a channel that gets an item once the decision is made or the turn is stopped."""
        join_scope(self._watch)
        channel = Channel[None]()
        for future in (decision, self._watch.stopped):
            future.add_done_callback(lambda _: channel.put(None))
        return channel

    def _may_run(self, decision: object) -> bool:
        # A turn can be stopped while the user decides, and then no decision may start the tool.
        if self._approve and self._watch.was_interrupted():
            return False
        if decision is True:
            return True
        # Truthiness is not enough: a dialog's "No" button is often a true value.
        if not isinstance(decision, bool | str):
            message = f"`approve` must give True, False or a reason to refuse, not {decision!r}"
            raise InvalidRequestError(message, param="approve")
        self.result = f"The user refused this call, so it did not run. {decision or ''}".strip()
        return False

    def _call(self) -> object:
        raise_if_cancelled()
        self.result = "The call started, but its result is unknown because it was stopped."
        return self._tool.function(**self._arguments)

    def _set_result(self, result: object) -> None:
        if not isinstance(result, str):
            result = msgspec.json.encode(result, enc_hook=_encode_hook).decode()
        self.result = result

    @contextmanager
    def _catching_errors(self) -> Iterator[None]:
        """Make an exception the call's result, so that the model can try something else."""
        try:
            yield
        except Exception as cause:
            raise_if_cancelled()  # A tool that was cancelled has not failed.
            log.warning("The tool %s raised", self._tool.name, exc_info=True)
            self.result = f"Error: {type(cause).__name__}: {cause}"


def _outcome(decision: Future[Any]) -> object:
    return decision.done() and not decision.cancelled() and decision.result()


def _reject_coroutine(result: object, param: str, source: str) -> None:
    if inspect.iscoroutine(result):
        result.close()
        message = f"{source} is async, so it needs `client.aio.act` or `client.aio.conversation`"
        raise InvalidRequestError(message, param=param)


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
