"""The client's blocking face."""

import atexit
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from stoker.acting import Act, Function, Outcome
from stoker.aio import AsyncClient
from stoker.conversation.faces import Conversation
from stoker.conversation.history import History
from stoker.conversation.keeper import Keeper, Overflow
from stoker.conversation.turn import OnDropped
from stoker.core.call import OnProgress
from stoker.core.connection import Connection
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
from stoker.streams import Stream
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
)
from stoker_protocol.errors import AbortedError, InvalidRequestError
from stoker_protocol.options import LogLevel
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import ModelInfo, Pulse, Status

T = TypeVar("T")


class _Creator:
    def __init__(self, desk: Desk) -> None:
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


class Chat:
    def __init__(self, desk: Desk) -> None:
        self.completions = ChatCompletions(desk)


class Client:
    """Comes from `stoker.spawn()` or `stoker.connect()`. Any number of threads may share one."""

    def __init__(
        self, connection: Connection, endpoint: str, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._connection = connection
        self._desk = desk = Desk(connection)
        self._on_close = on_close
        self._pid = os.getpid()
        self.endpoint = endpoint
        self.chat = Chat(desk)
        self.completions = Completions(desk)
        self.aio = AsyncClient(desk, self.close)
        atexit.register(self.close)

    def reload(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ReloadKeywords],
    ) -> ModelInfo:
        """Load a model, downloading it if need be, and make it this client's default."""
        return self._desk.reload(model, options, on_progress, timeout).wait()

    def act(
        self,
        messages: Messages,
        tools: Iterable[Function],
        *,
        max_rounds: int = 8,
        **keywords: Unpack[ActKeywords],
    ) -> Outcome:
        """Answer a chat, running the functions that the model calls on this thread."""
        act = Act(messages, tools, max_rounds, keywords)
        while act.outcome is None:
            for errand in act.errands(self.chat.completions.create(**act.request)):
                with errand.reporting_failure():
                    errand.result = errand.run()
                if inspect.iscoroutine(errand.result):
                    errand.result.close()
                    message = f"The tool {errand.tool.name} is async, so it needs `client.aio.act`"
                    raise InvalidRequestError(message, param="tools")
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

    def unload(self, model: ModelName | None = None, *, timeout: float | None = None) -> None:
        """Let go of one model or of all. A model leaves memory once no other client holds it."""
        self._desk.unload(model, timeout).wait()

    def interrupt_generate(self, stream_id: str | None = None) -> None:
        """Stop one stream, or every generation and load that this client has started so far."""
        self._desk.interrupt_generate(stream_id)

    def set_log_level(self, level: LogLevel, *, timeout: float | None = None) -> None:
        self._desk.set_log_level(level, timeout).wait()

    def set_app_config(self, config: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Give models names and default options: `{"model_list": [{"model_id", "model"}]}`."""
        self._desk.set_app_config(config, timeout).wait()

    def keep_alive(self, *, timeout: float | None = None) -> Pulse:
        """Wait until a worker answers. The client renews its lease without this."""
        return self._desk.keep_alive(timeout).wait()

    def status(self, *, timeout: float | None = None) -> Status:
        return self._desk.status(timeout).wait()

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
