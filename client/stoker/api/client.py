"""The blocking client."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from stoker.api.answers import Answers
from stoker.api.async_client import AsyncClient
from stoker.api.conversation import Conversation
from stoker.api.keywords import (
    ActKeywords,
    ConversationKeywords,
    Format,
    Messages,
    ReloadKeywords,
    RerankKeywords,
    TokenizeKeywords,
)
from stoker.api.resources import ChatResource, Completions, Embeddings, Models
from stoker.api.suspension import SuspensionHold
from stoker.api.tool_loop import Outcome, ToolLoop
from stoker.conversation.history import History
from stoker.conversation.manager import ConversationManager, Overflow
from stoker.conversation.turn import OnDropped
from stoker.core.arguments import ModelName
from stoker.core.call import InterruptWatch, OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.cancellation import raise_if_cancelled
from stoker.core.connection import Connection
from stoker.core.worker_state import WorkerState
from stoker.structured.tools import MAX_ROUNDS, Approve, ToolFunction, Toolset
from stoker_protocol import messages as m
from stoker_protocol.errors import AbortedError
from stoker_protocol.options import LogLevel
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.rerank import RerankResponse
from stoker_protocol.results import GenerateProgress, HeartbeatInfo, ModelInfo, Status, Suspension

T = TypeVar("T")


class Client:
    """A client from `spawn()`, `shared()` or `connect()`. Any number of threads may share it."""

    def __init__(
        self, connection: Connection, endpoint: str, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._connection = connection
        self._factory = factory = CallFactory(connection)
        self._on_close = on_close
        self._pid = os.getpid()
        self.endpoint = endpoint
        self.chat = ChatResource(factory)
        self.completions = Completions(factory)
        self.embeddings = Embeddings(factory)
        self.models = Models(factory)
        self.answers = Answers(factory)
        self.aio = AsyncClient(factory, self.close)
        atexit.register(self.close)

    @overload
    def reload(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> ModelInfo: ...
    @overload
    def reload(
        self,
        model: list[Any] | tuple[ModelName, ...],
        *,
        chat_opts: Sequence[ReloadKeywords | None] | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> list[ModelInfo]: ...
    def reload(
        self,
        model: ModelName | Sequence[ModelName],
        *,
        chat_opts: Sequence[ReloadKeywords | None] | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> Any:
        """Load a model, downloading it if necessary, and make it this client's default.

        Returns its `ModelInfo`. Given a list of models, and optionally `chat_opts` for each, it
        returns a list.
        """
        given = {**options, "chat_opts": chat_opts}
        return self._factory.reload(model, given, on_progress, timeout).wait()

    def act(
        self,
        messages: Messages,
        tools: Iterable[ToolFunction],
        *,
        approve: Approve | None = None,
        max_rounds: int = MAX_ROUNDS,
        **keywords: Unpack[ActKeywords],
    ) -> Outcome:
        """Answer a chat, and run each tool that the model calls. The tools run on this thread."""
        with InterruptWatch(self._connection) as watch:
            loop = ToolLoop(watch, messages, Toolset(tools, approve, max_rounds), keywords)
            while loop.outcome is None:
                start_round = partial(self._factory.generate, ChatCompletionRequest, loop.request)
                for invocation in loop.invocations(watch.start(start_round).wait()):
                    invocation.run()
            return loop.outcome

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Messages | None = None,
        overflow: Overflow = "error",
        on_dropped: OnDropped | None = None,
        **defaults: Unpack[ConversationKeywords[Format]],
    ) -> Conversation:
        """Start a chat that keeps its history. `defaults` apply to each of its turns."""
        history = History.of(system, messages)
        return Conversation(
            ConversationManager(self._factory, history, overflow, on_dropped, defaults)
        )

    def generate(
        self,
        input: str | Messages,
        on_message: Callable[[GenerateProgress], object] | None = None,
        stream_interval: int = 1,
        **keywords: Unpack[ActKeywords],
    ) -> str:
        """Continue this client's built-in chat, and return the answer's text.

        `on_message` gets the text so far after every `stream_interval` tokens.
        """
        return self._factory.generate_text(input, on_message, stream_interval, keywords).wait()

    def get_message(self, model: ModelName | None = None) -> str:
        """The text of this client's current or last answer."""
        return self._factory.get_message(model)

    def runtime_stats_text(self, model: ModelName | None = None) -> str:
        return self._factory.runtime_stats_text(model)

    def reset_chat(self, keep_stats: bool = False, *, timeout: float | None = None) -> None:
        """Clear the built-in chat and the raw token sequence, and reset its logit processors."""
        # Check first, since the client's state changes before the call is made.
        raise_if_cancelled()
        self._factory.reset_chat(keep_stats, timeout).wait()

    def forward_tokens_and_sample(
        self,
        input_ids: Sequence[int],
        is_prefill: bool = False,
        *,
        model: ModelName | None = None,
        timeout: float | None = None,
    ) -> int:
        """Append tokens to this client's raw sequence, and sample a token without appending it."""
        return self._factory.forward(input_ids, is_prefill, model, timeout).wait()

    def rerank(
        self, query: str, documents: Iterable[str], **keywords: Unpack[RerankKeywords]
    ) -> RerankResponse:
        """Score the documents by their relevance to the query. The best result comes first."""
        return self._factory.rerank({"query": query, "documents": documents, **keywords}).wait()

    def tokenize(
        self,
        text: str | None = None,
        *,
        model: ModelName | None = None,
        timeout: float | None = None,
        **chat: Unpack[TokenizeKeywords],
    ) -> list[int]:
        """Return the prompt's token ids for a text or for `messages`."""
        return self._factory.tokenize(text, model, timeout, chat).wait()

    def detokenize(
        self, tokens: Sequence[int], *, model: ModelName | None = None, timeout: float | None = None
    ) -> str:
        return self._factory.detokenize(tokens, model, timeout).wait()

    def custom_request(
        self, name: str, message: object = None, *, timeout: float | None = None
    ) -> Any:
        """Call a plugin's handler. The request is never sent twice, even if the worker dies."""
        return self._factory.custom_request(name, message, timeout).wait()

    def get_gpu_vendor(self, *, timeout: float | None = None) -> str:
        return self._factory.ask(m.GetGpuVendor, str, timeout).wait()

    def get_max_storage_buffer_binding_size(self, *, timeout: float | None = None) -> int:
        return self._factory.ask(m.GetMaxBufferSize, int, timeout).wait()

    def unload(self, model: ModelName | None = None, *, timeout: float | None = None) -> None:
        """Release one model or all of them. A model is freed once no other client holds it."""
        # Check first, since the client's state changes before the call is made.
        raise_if_cancelled()
        self._factory.unload(model, timeout).wait()

    def interrupt_generate(self, stream_id: str | None = None) -> None:
        """Stop one stream, or all the work that this client has started, `act` included."""
        self._factory.interrupt_generate(stream_id)

    def set_log_level(self, level: LogLevel, *, timeout: float | None = None) -> None:
        self._factory.set_log_level(level, timeout).wait()

    def set_app_config(self, config: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Set this client's catalogue, as `{"model_list": [{"model_id", "model"}]}`."""
        self._factory.set_app_config(config, timeout).wait()

    def keep_alive(self, *, timeout: float | None = None) -> HeartbeatInfo:
        """Wait until a worker answers. The client renews its lease automatically."""
        return self._factory.ask(m.KeepAlive, HeartbeatInfo, timeout).wait()

    def status(self, *, timeout: float | None = None) -> Status:
        return self._factory.ask(m.GetStatus, Status, timeout).wait()

    def suspend(self, reason: str = "", *, timeout: float | None = None) -> SuspensionHold:
        """Free all of the worker's device memory, and return once it is free. Use it in a `with`.

        Every client's requests wait and are told `reason`. They go on when the block ends, after
        `resume`, or when this client closes or dies.
        """
        return SuspensionHold(self._connection, reason, timeout)

    def resume(self, *, timeout: float | None = None) -> list[Suspension]:
        """End every suspension, whichever client began it, and return those that have ended."""
        return self._factory.ask(m.ResumeWorker, list[Suspension], timeout).wait()

    def on_state(self, callback: Callable[[WorkerState], object]) -> Callable[[], None]:
        """Run `callback` with the worker's current state, and then with each change of it.

        Returns a function that unsubscribes it.
        """
        return self._connection.subscribe_to_state(callback)

    def on_worker_lost(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Run `callback` whenever the worker is lost. Returns a function that unsubscribes it."""
        return self._connection.subscribe("lost", callback)

    def on_worker_back(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Run `callback` whenever a worker is back. Returns a function that unsubscribes it."""
        return self._connection.subscribe("back", callback)

    def close(self) -> None:
        """End open calls with `AbortedError`, and stop the worker if this client spawned it."""
        if os.getpid() == self._pid:  # A forked child must not stop its parent's worker.
            self._connection.shut_down(AbortedError("The client is closed"))
            self._on_close()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aio.close()
