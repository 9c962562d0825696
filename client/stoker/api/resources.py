"""The client's OpenAI-style resources: `chat`, `completions`, `embeddings` and `models`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeVar, Unpack, overload

from stoker.api.keywords import (
    ChatCreateKeywords,
    CompletionKeywords,
    EmbeddingKeywords,
    ParseKeywords,
)
from stoker.api.streams import AsyncStream, Stream, open_async_stream, open_stream
from stoker.api.typed_output import ParseRequest
from stoker.core.arguments import ModelName
from stoker.core.async_support import bridge_callback, bridge_callbacks, start_with_images
from stoker.core.call import OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.cancellation import raise_if_cancelled
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import StoredModel

T = TypeVar("T")


class _Resource:
    """The base of the blocking resources that have a `create` method."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    def _create(self, kind: type[Body], stream: bool | None, keywords: Mapping[str, Any]) -> Any:
        generation = self._factory.generate(kind, {**keywords, "stream": stream})
        return open_stream(self._factory.connection, generation) if stream else generation.wait()


class ChatCompletions(_Resource):
    """`client.chat.completions`: chat completions."""

    @overload
    def create(
        self, *, stream: Literal[False] | None = None, **keywords: Unpack[ChatCreateKeywords]
    ) -> ChatCompletion: ...
    @overload
    def create(
        self, *, stream: Literal[True], **keywords: Unpack[ChatCreateKeywords]
    ) -> Stream[ChatCompletionChunk]: ...
    def create(self, *, stream: bool | None = None, **keywords: Unpack[ChatCreateKeywords]) -> Any:
        """Answer a chat. With `stream=True`, this returns at once."""
        return self._create(ChatCompletionRequest, stream, keywords)

    def parse(self, *, response_format: type[T], **keywords: Unpack[ParseKeywords]) -> T:
        """Answer with an instance of a msgspec Struct, a dataclass or a Pydantic model."""
        parser = ParseRequest(response_format, keywords)
        return parser.read(self._create(ChatCompletionRequest, False, parser.keywords))


class Completions(_Resource):
    """`client.completions`: text completions."""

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


class Embeddings(_Resource):
    """`client.embeddings`: text embeddings."""

    def create(self, **keywords: Unpack[EmbeddingKeywords]) -> CreateEmbeddingResponse:
        return self._factory.embed(keywords).wait()


class ChatResource:
    """`client.chat`, which holds `completions` as in the OpenAI SDK."""

    def __init__(self, factory: CallFactory) -> None:
        self.completions = ChatCompletions(factory)


class _AsyncResource:
    """The base of the async resources that have a `create` method."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    async def _create(
        self, kind: type[Body], stream: bool | None, keywords: Mapping[str, Any]
    ) -> Any:
        request = bridge_callbacks(keywords) | {"stream": stream}
        start = partial(self._factory.generate, kind)
        generation = await start_with_images(self._factory.connection, request, start)
        if stream:
            return await open_async_stream(self._factory.connection, generation)
        return await generation.wait_async()


class AsyncChatCompletions(_AsyncResource):
    """`client.aio.chat.completions`: chat completions."""

    @overload
    async def create(
        self, *, stream: Literal[False] | None = None, **keywords: Unpack[ChatCreateKeywords]
    ) -> ChatCompletion: ...
    @overload
    async def create(
        self, *, stream: Literal[True], **keywords: Unpack[ChatCreateKeywords]
    ) -> AsyncStream[ChatCompletionChunk]: ...
    async def create(
        self, *, stream: bool | None = None, **keywords: Unpack[ChatCreateKeywords]
    ) -> Any:
        return await self._create(ChatCompletionRequest, stream, keywords)

    async def parse(self, *, response_format: type[T], **keywords: Unpack[ParseKeywords]) -> T:
        parser = ParseRequest(response_format, keywords)
        return parser.read(await self._create(ChatCompletionRequest, False, parser.keywords))


class AsyncCompletions(_AsyncResource):
    """`client.aio.completions`: text completions."""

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


class AsyncEmbeddings(_AsyncResource):
    """`client.aio.embeddings`: text embeddings."""

    async def create(self, **keywords: Unpack[EmbeddingKeywords]) -> CreateEmbeddingResponse:
        return await self._factory.embed(bridge_callbacks(keywords)).wait_async()


class AsyncChatResource:
    """`client.aio.chat`, which holds `completions` as in the OpenAI SDK."""

    def __init__(self, factory: CallFactory) -> None:
        self.completions = AsyncChatCompletions(factory)


class Models:
    """`client.models`: the worker's model store."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    def retrieve(self, model: ModelName, *, timeout: float | None = None) -> StoredModel:
        """Return a model's size, and whether it is stored and fits. No weights are downloaded."""
        return self._factory.describe_model(model, timeout).wait()

    def pull(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> StoredModel:
        """Download a model without loading it. An interrupted download resumes on the next try."""
        return self._factory.pull_model(model, on_progress, timeout).wait()

    def delete(self, model: ModelName, *, timeout: float | None = None) -> None:
        # Check first, since the client's state changes before the call is made.
        raise_if_cancelled()
        self._factory.delete_model(model, timeout).wait()

    def list(self, *, timeout: float | None = None) -> list[StoredModel]:
        return self._factory.list_models(timeout).wait()


class AsyncModels:
    """`client.aio.models`: the worker's model store."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    async def retrieve(self, model: ModelName, *, timeout: float | None = None) -> StoredModel:
        return await self._factory.describe_model(model, timeout).wait_async()

    async def pull(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> StoredModel:
        call = self._factory.pull_model(model, bridge_callback(on_progress), timeout)
        return await call.wait_async()

    async def delete(self, model: ModelName, *, timeout: float | None = None) -> None:
        await self._factory.delete_model(model, timeout).wait_async()

    async def list(self, *, timeout: float | None = None) -> list[StoredModel]:
        return await self._factory.list_models(timeout).wait_async()
