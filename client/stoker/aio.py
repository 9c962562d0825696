"""The client's awaitable face, for asyncio and trio. `Client` documents each call."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from stoker.acting import Act, Function, Outcome
from stoker.conversation.faces import AsyncConversation
from stoker.conversation.history import History
from stoker.conversation.keeper import Keeper, Overflow
from stoker.conversation.turn import OnDropped
from stoker.core.call import OnProgress
from stoker.core.desk import Desk
from stoker.keywords import (
    ActKeywords,
    ChatKeywords,
    CompletionKeywords,
    ConversationKeywords,
    Messages,
    ModelName,
    ParseKeywords,
    ReloadKeywords,
)
from stoker.shapes import Form
from stoker.streams import AsyncStream, Done
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
)
from stoker_protocol.options import LogLevel
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import ModelInfo, Pulse, Status

T = TypeVar("T")


def _bridged(callback: Any) -> Any:
    """A callback runs on its call's thread. What it returns to await runs on the caller's loop."""
    import anyio.from_thread
    import anyio.lowlevel

    token = anyio.lowlevel.current_token()

    async def finish(result: Awaitable[object]) -> None:
        await result

    def bridge(argument: object) -> None:
        if isinstance(result := callback(argument), Awaitable):
            anyio.from_thread.run(finish, result, token=token)

    return bridge if callable(callback) else callback


class _Creator:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    async def _create(
        self, kind: type[Body], stream: bool | None, keywords: Mapping[str, Any]
    ) -> Any:
        hooks = {name: _bridged(keywords.get(name)) for name in ("on_token", "on_progress")}
        generation = self._desk.generate(kind, {**keywords, **hooks, "stream": stream})
        if stream:
            return AsyncStream(self._desk.connection, generation)
        return await generation.wait_async()


class AsyncChatCompletions(_Creator):
    @overload
    async def create(
        self, *, stream: Literal[False] | None = None, **keywords: Unpack[ChatKeywords]
    ) -> ChatCompletion: ...
    @overload
    async def create(
        self, *, stream: Literal[True], **keywords: Unpack[ChatKeywords]
    ) -> AsyncStream[ChatCompletionChunk]: ...
    async def create(self, *, stream: bool | None = None, **keywords: Unpack[ChatKeywords]) -> Any:
        return await self._create(ChatCompletionRequest, stream, keywords)

    async def parse(self, *, response_format: type[T], **keywords: Unpack[ParseKeywords]) -> T:
        form = Form(response_format, keywords)
        return form.read(await self._create(ChatCompletionRequest, False, form.keywords))


class AsyncCompletions(_Creator):
    @overload
    async def create(
        self, *, stream: Literal[False] | None = None, **keywords: Unpack[CompletionKeywords]
    ) -> Completion: ...
    @overload
    async def create(
        self, *, stream: Literal[True], **keywords: Unpack[CompletionKeywords]
    ) -> AsyncStream[CompletionChunk]: ...
    async def create(
        self, *, stream: bool | None = None, **keywords: Unpack[CompletionKeywords]
    ) -> Any:
        return await self._create(CompletionRequest, stream, keywords)


class AsyncChat:
    def __init__(self, desk: Desk) -> None:
        self.completions = AsyncChatCompletions(desk)


class AsyncClient:
    """`client.aio`. Cancelling a task that awaits a call cancels the call."""

    def __init__(self, desk: Desk, close: Callable[[], None]) -> None:
        self._desk = desk
        self._close = close
        self.chat = AsyncChat(desk)
        self.completions = AsyncCompletions(desk)

    async def reload(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> ModelInfo:
        return await self._desk.reload(model, options, _bridged(on_progress), timeout).wait_async()

    async def act(
        self,
        messages: Messages,
        tools: Iterable[Function],
        *,
        max_rounds: int = 8,
        **keywords: Unpack[ActKeywords],
    ) -> Outcome:
        """An async function is awaited, and any other runs on a thread."""
        import anyio.to_thread

        act = Act(messages, tools, max_rounds, keywords)
        while act.outcome is None:
            for errand in act.errands(await self.chat.completions.create(**act.request)):
                with errand.reporting_failure():
                    result = await anyio.to_thread.run_sync(errand.run)
                    errand.result = await result if isinstance(result, Awaitable) else result
        return act.outcome

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Messages | None = None,
        overflow: Overflow = "error",
        on_dropped: OnDropped | None = None,
        **defaults: Unpack[ConversationKeywords],
    ) -> AsyncConversation:
        history = History.of(system, messages)
        return AsyncConversation(
            Keeper(self._desk, history, overflow, on_dropped, defaults, _bridged)
        )

    async def unload(self, model: ModelName | None = None, *, timeout: float | None = None) -> None:
        await self._desk.unload(model, timeout).wait_async()

    def interrupt_generate(self, stream_id: str | None = None) -> Done:
        self._desk.interrupt_generate(stream_id)
        return Done()

    async def set_log_level(self, level: LogLevel, *, timeout: float | None = None) -> None:
        await self._desk.set_log_level(level, timeout).wait_async()

    async def set_app_config(
        self, config: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        await self._desk.set_app_config(config, timeout).wait_async()

    async def keep_alive(self, *, timeout: float | None = None) -> Pulse:
        return await self._desk.keep_alive(timeout).wait_async()

    async def status(self, *, timeout: float | None = None) -> Status:
        return await self._desk.status(timeout).wait_async()

    async def close(self) -> None:
        import anyio.to_thread

        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
