"""The async client, for asyncio and trio. `Client` documents each method."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from stoker.api.answers import AsyncAnswers
from stoker.api.conversation import AsyncConversation
from stoker.api.keywords import (
    ActKeywords,
    ConversationKeywords,
    Format,
    Messages,
    ReloadKeywords,
    RerankKeywords,
    TokenizeKeywords,
)
from stoker.api.resources import AsyncChatResource, AsyncCompletions, AsyncEmbeddings, AsyncModels
from stoker.api.streams import Done
from stoker.api.suspension import AsyncSuspensionHold
from stoker.api.tool_loop import Outcome, ToolLoop
from stoker.conversation.async_manager import AsyncConversationManager
from stoker.conversation.history import History
from stoker.conversation.manager import ConversationManager, Overflow
from stoker.conversation.turn import OnDropped
from stoker.core.arguments import ModelName
from stoker.core.async_support import (
    bridge_callback,
    bridge_callbacks,
    run_on_thread,
    start_with_images,
)
from stoker.core.call import Call, InterruptWatch, OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.images import find_images
from stoker.core.worker_state import WorkerState
from stoker.structured.tools import MAX_ROUNDS, Approve, ToolFunction, Toolset
from stoker_protocol import messages as m
from stoker_protocol.options import LogLevel
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.rerank import RerankResponse
from stoker_protocol.results import GenerateProgress, HeartbeatInfo, ModelInfo, Status, Suspension

T = TypeVar("T")


class AsyncClient:
    """The async API, at `client.aio`. Cancelling a task that awaits a call cancels the call."""

    def __init__(self, factory: CallFactory, close: Callable[[], None]) -> None:
        self._factory = factory
        self._close = close
        self.chat = AsyncChatResource(factory)
        self.completions = AsyncCompletions(factory)
        self.embeddings = AsyncEmbeddings(factory)
        self.models = AsyncModels(factory)
        self.answers = AsyncAnswers(factory)

    @overload
    async def reload(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> ModelInfo: ...
    @overload
    async def reload(
        self,
        model: list[Any] | tuple[ModelName, ...],
        *,
        chat_opts: Sequence[ReloadKeywords | None] | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> list[ModelInfo]: ...
    async def reload(
        self,
        model: ModelName | Sequence[ModelName],
        *,
        chat_opts: Sequence[ReloadKeywords | None] | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> Any:
        given = {**options, "chat_opts": chat_opts}
        call = self._factory.reload(model, given, bridge_callback(on_progress), timeout)
        return await call.wait_async()

    async def act(
        self,
        messages: Messages,
        tools: Iterable[ToolFunction],
        *,
        approve: Approve | None = None,
        max_rounds: int = MAX_ROUNDS,
        **keywords: Unpack[ActKeywords],
    ) -> Outcome:
        """Like `Client.act`. Async tools are awaited, and other tools run on a thread."""
        import anyio.lowlevel

        with InterruptWatch(self._factory.connection) as watch:
            copied, _ = find_images(messages)
            loop = await run_on_thread(
                lambda: ToolLoop(watch, copied, Toolset(tools, approve, max_rounds), keywords)
            )
            while loop.outcome is None:
                await anyio.lowlevel.checkpoint_if_cancelled()
                start_round = partial(
                    self._factory.generate, ChatCompletionRequest, bridge_callbacks(loop.request)
                )
                for invocation in loop.invocations(await watch.start(start_round).wait_async()):
                    await invocation.run_async()
            return loop.outcome

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Messages | None = None,
        overflow: Overflow = "error",
        on_dropped: OnDropped | None = None,
        **defaults: Unpack[ConversationKeywords[Format]],
    ) -> AsyncConversation:
        manager = ConversationManager(
            self._factory, History(), overflow, on_dropped, defaults, bridge_callback
        )
        return AsyncConversation(AsyncConversationManager(manager, system, messages))

    async def generate(
        self,
        input: str | Messages,
        on_message: Callable[[GenerateProgress], object] | None = None,
        stream_interval: int = 1,
        **keywords: Unpack[ActKeywords],
    ) -> str:
        def start(given: object) -> Call[str]:
            return self._factory.generate_text(
                given, bridge_callback(on_message), stream_interval, bridge_callbacks(keywords)
            )

        call = await start_with_images(self._factory.connection, input, start)
        return await call.wait_async()

    async def get_message(self, model: ModelName | None = None) -> str:
        return self._factory.get_message(model)

    async def runtime_stats_text(self, model: ModelName | None = None) -> str:
        return self._factory.runtime_stats_text(model)

    async def reset_chat(self, keep_stats: bool = False, *, timeout: float | None = None) -> None:
        await self._factory.reset_chat(keep_stats, timeout).wait_async()

    async def forward_tokens_and_sample(
        self,
        input_ids: Sequence[int],
        is_prefill: bool = False,
        *,
        model: ModelName | None = None,
        timeout: float | None = None,
    ) -> int:
        return await self._factory.forward(input_ids, is_prefill, model, timeout).wait_async()

    async def rerank(
        self, query: str, documents: Iterable[str], **keywords: Unpack[RerankKeywords]
    ) -> RerankResponse:
        request = {"query": query, "documents": documents, **bridge_callbacks(keywords)}
        return await self._factory.rerank(request).wait_async()

    async def tokenize(
        self,
        text: str | None = None,
        *,
        model: ModelName | None = None,
        timeout: float | None = None,
        **chat: Unpack[TokenizeKeywords],
    ) -> list[int]:
        start = partial(self._factory.tokenize, text, model, timeout)
        call = await start_with_images(self._factory.connection, chat, start)
        return await call.wait_async()

    async def detokenize(
        self, tokens: Sequence[int], *, model: ModelName | None = None, timeout: float | None = None
    ) -> str:
        return await self._factory.detokenize(tokens, model, timeout).wait_async()

    async def custom_request(
        self, name: str, message: object = None, *, timeout: float | None = None
    ) -> Any:
        return await self._factory.custom_request(name, message, timeout).wait_async()

    async def get_gpu_vendor(self, *, timeout: float | None = None) -> str:
        return await self._factory.ask(m.GetGpuVendor, str, timeout).wait_async()

    async def get_max_storage_buffer_binding_size(self, *, timeout: float | None = None) -> int:
        return await self._factory.ask(m.GetMaxBufferSize, int, timeout).wait_async()

    async def unload(self, model: ModelName | None = None, *, timeout: float | None = None) -> None:
        await self._factory.unload(model, timeout).wait_async()

    def interrupt_generate(self, stream_id: str | None = None) -> Done:
        self._factory.interrupt_generate(stream_id)
        return Done()

    async def set_log_level(self, level: LogLevel, *, timeout: float | None = None) -> None:
        await self._factory.set_log_level(level, timeout).wait_async()

    async def set_app_config(
        self, config: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        await self._factory.set_app_config(config, timeout).wait_async()

    async def keep_alive(self, *, timeout: float | None = None) -> HeartbeatInfo:
        return await self._factory.ask(m.KeepAlive, HeartbeatInfo, timeout).wait_async()

    async def status(self, *, timeout: float | None = None) -> Status:
        return await self._factory.ask(m.GetStatus, Status, timeout).wait_async()

    def suspend(self, reason: str = "", *, timeout: float | None = None) -> AsyncSuspensionHold:
        return AsyncSuspensionHold(self._factory.connection, reason, timeout)

    async def resume(self, *, timeout: float | None = None) -> list[Suspension]:
        return await self._factory.ask(m.ResumeWorker, list[Suspension], timeout).wait_async()

    def on_state(self, callback: Callable[[WorkerState], object]) -> Callable[[], None]:
        return self._factory.connection.subscribe_to_state(bridge_callback(callback))

    async def close(self) -> None:
        import anyio.to_thread

        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
