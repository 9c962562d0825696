"""The client's blocking face."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from stoker.api.async_client import AsyncClient
from stoker.api.keywords import (
    ActKeywords,
    ChatKeywords,
    CompletionKeywords,
    ConversationKeywords,
    EmbeddingKeywords,
    Messages,
    ModelName,
    ParseKeywords,
    ReloadKeywords,
    TokenizeKeywords,
)
from stoker.api.models import Models
from stoker.api.streams import Stream
from stoker.api.tool_loop import Act, Function, Outcome
from stoker.api.typed_output import Form
from stoker.conversation.faces import Conversation
from stoker.conversation.history import History
from stoker.conversation.keeper import Keeper, Overflow
from stoker.conversation.turn import OnDropped
from stoker.core.call import OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.cancellation import raise_if_cancelled
from stoker.core.connection import Connection
from stoker.core.interrupts import InterruptWatch
from stoker_protocol import messages as m
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse
from stoker_protocol.errors import AbortedError
from stoker_protocol.options import LogLevel
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import GenerateProgress, HeartbeatInfo, ModelInfo, Status

T = TypeVar("T")


class _Creator:
    def __init__(self, desk: CallFactory) -> None:
        self._desk = desk

    def _create(self, kind: type[Body], stream: bool | None, keywords: Mapping[str, Any]) -> Any:
        generation = self._desk.generate(kind, {**keywords, "stream": stream})
        return Stream(self._desk.connection, generation) if stream else generation.wait()


class ChatCompletions(_Creator):
    @overload
    def create(
        self, *, stream: Literal[False] | None = None, **keywords: Unpack[ChatKeywords]
    ) -> ChatCompletion: ...
    @overload
    def create(
        self, *, stream: Literal[True], **keywords: Unpack[ChatKeywords]
    ) -> Stream[ChatCompletionChunk]: ...
    def create(self, *, stream: bool | None = None, **keywords: Unpack[ChatKeywords]) -> Any:
        """Answer a chat. With `stream=True`, this returns at once."""
        return self._create(ChatCompletionRequest, stream, keywords)

    def parse(self, *, response_format: type[T], **keywords: Unpack[ParseKeywords]) -> T:
        """Answer with an instance of a msgspec Struct, a dataclass or a Pydantic model."""
        form = Form(response_format, keywords)
        return form.read(self._create(ChatCompletionRequest, False, form.keywords))


class Completions(_Creator):
    @overload
    def create(
        self, *, stream: Literal[False] | None = None, **keywords: Unpack[CompletionKeywords]
    ) -> Completion: ...
    @overload
    def create(
        self, *, stream: Literal[True], **keywords: Unpack[CompletionKeywords]
    ) -> Stream[CompletionChunk]: ...
    def create(self, *, stream: bool | None = None, **keywords: Unpack[CompletionKeywords]) -> Any:
        """Continue a raw prompt. With `stream=True`, this returns at once."""
        return self._create(CompletionRequest, stream, keywords)


class Embeddings(_Creator):
    def create(self, **keywords: Unpack[EmbeddingKeywords]) -> CreateEmbeddingResponse:
        return self._desk.embed(keywords).wait()


class Chat:
    def __init__(self, desk: CallFactory) -> None:
        self.completions = ChatCompletions(desk)


class Client:
    """Comes from `spawn()`, `shared()` or `connect()`. Any number of threads may share one."""

    def __init__(
        self, connection: Connection, endpoint: str, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._connection = connection
        self._desk = desk = CallFactory(connection)
        self._on_close = on_close
        self._pid = os.getpid()
        self.endpoint = endpoint
        self.chat = Chat(desk)
        self.completions = Completions(desk)
        self.embeddings = Embeddings(desk)
        self.models = Models(desk)
        self.aio = AsyncClient(desk, self.close)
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
        """Load a model, downloading it if need be, and make it this client's default.

        Returns its `ModelInfo`. A list of models, with `chat_opts` for each, returns a list.
        """
        given = {**options, "chat_opts": chat_opts}
        return self._desk.reload(model, given, on_progress, timeout).wait()

    def act(
        self,
        messages: Messages,
        tools: Iterable[Function],
        *,
        max_rounds: int = 8,
        **keywords: Unpack[ActKeywords],
    ) -> Outcome:
        """Answer a chat, running the functions that the model calls on this thread."""
        with InterruptWatch(self._connection) as watch:
            act = Act(watch, messages, tools, max_rounds, keywords)
            while act.outcome is None:
                ask = partial(self._desk.generate, ChatCompletionRequest, act.request)
                for errand in act.errands(watch.start(ask).wait()):
                    with errand.reporting_failure():
                        errand.result = errand.run()
                    errand.refuse_coroutine()
            return act.outcome

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Messages | None = None,
        overflow: Overflow = "error",
        on_dropped: OnDropped | None = None,
        **defaults: Unpack[ConversationKeywords],
    ) -> Conversation:
        """Begin a chat that keeps its history. `defaults` apply to each of its turns."""
        history = History.of(system, messages)
        return Conversation(Keeper(self._desk, history, overflow, on_dropped, defaults))

    def generate(
        self,
        input: str | Messages,
        on_message: Callable[[GenerateProgress], object] | None = None,
        stream_interval: int = 1,
        **keywords: Unpack[ActKeywords],
    ) -> str:
        """Continue this client's own chat. `on_message` gets the text so far, at that interval."""
        return self._desk.generate_text(input, on_message, stream_interval, keywords).wait()

    def get_message(self, model: ModelName | None = None) -> str:
        """The text of this client's current or last answer."""
        return self._desk.get_message(model)

    def runtime_stats_text(self, model: ModelName | None = None) -> str:
        return self._desk.runtime_stats_text(model)

    def reset_chat(self, keep_stats: bool = False, *, timeout: float | None = None) -> None:
        """Forget the chat of `generate` and the raw sequence, and reset its logit processors."""
        raise_if_cancelled()  # It changes the client before it asks the worker.
        self._desk.reset_chat(keep_stats, timeout).wait()

    def forward_tokens_and_sample(
        self,
        input_ids: Sequence[int],
        is_prefill: bool = False,
        *,
        model: ModelName | None = None,
        timeout: float | None = None,
    ) -> int:
        """Add tokens to this client's raw sequence, and sample the next, which is not added."""
        return self._desk.forward(input_ids, is_prefill, model, timeout).wait()

    def tokenize(
        self,
        text: str | None = None,
        *,
        model: ModelName | None = None,
        timeout: float | None = None,
        **chat: Unpack[TokenizeKeywords],
    ) -> list[int]:
        """The tokens that the model would be given, for a text or for `messages`."""
        return self._desk.tokenize(text, model, timeout, chat).wait()

    def detokenize(
        self, tokens: Sequence[int], *, model: ModelName | None = None, timeout: float | None = None
    ) -> str:
        return self._desk.detokenize(tokens, model, timeout).wait()

    def custom_request(
        self, name: str, message: object = None, *, timeout: float | None = None
    ) -> Any:
        """Call a plugin's handler. It is never sent twice, even if the worker dies."""
        return self._desk.custom_request(name, message, timeout).wait()

    def get_gpu_vendor(self, *, timeout: float | None = None) -> str:
        return self._desk.ask(m.GetGpuVendor, str, timeout).wait()

    def get_max_storage_buffer_binding_size(self, *, timeout: float | None = None) -> int:
        return self._desk.ask(m.GetMaxBufferSize, int, timeout).wait()

    def unload(self, model: ModelName | None = None, *, timeout: float | None = None) -> None:
        """Let go of one model or of all. A model leaves memory once no other client holds it."""
        raise_if_cancelled()  # It changes the client before it asks the worker.
        self._desk.unload(model, timeout).wait()

    def interrupt_generate(self, stream_id: str | None = None) -> None:
        """Stop one stream, or all the work that this client has started, `act` included."""
        self._desk.interrupt_generate(stream_id)

    def set_log_level(self, level: LogLevel, *, timeout: float | None = None) -> None:
        self._desk.set_log_level(level, timeout).wait()

    def set_app_config(self, config: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Give models names and default options: `{"model_list": [{"model_id", "model"}]}`."""
        self._desk.set_app_config(config, timeout).wait()

    def keep_alive(self, *, timeout: float | None = None) -> HeartbeatInfo:
        """Wait until a worker answers. The client renews its lease without this."""
        return self._desk.ask(m.KeepAlive, HeartbeatInfo, timeout).wait()

    def status(self, *, timeout: float | None = None) -> Status:
        return self._desk.ask(m.GetStatus, Status, timeout).wait()

    def on_worker_lost(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` whenever the worker stops answering. Returns what unsubscribes it."""
        return self._connection.subscribe("lost", callback)

    def on_worker_back(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` whenever a worker answers again. Returns what unsubscribes it."""
        return self._connection.subscribe("back", callback)

    def close(self) -> None:
        """End open calls with `AbortedError`, and stop the worker if this client spawned it."""
        if os.getpid() == self._pid:  # A fork's exit must leave its parent's worker alone.
            self._connection.shut(AbortedError("The client is closed"))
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
