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
from stoker.core.arguments import ModelName
from stoker.core.async_support import bridge_callback, bridge_callbacks, start_with_images
from stoker.core.call import OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.cancellation import raise_if_cancelled
from stoker.structured.typed_output import AnswerParser, Partial
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import StoredModel

T = TypeVar("T")


def _parse_request(parser: AnswerParser[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name, default in (("n", 1), ("tools", [])):
        if keywords.get(name) not in (None, default):
            message = f"`parse` returns one object, so `{name}` needs `create` or a conversation"
            raise InvalidRequestError(message, param=name)
    return {**keywords, "response_format": parser.response_format}


class _Resource:
    """The base of the blocking resources that have a `create` method."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    def _create(
        self,
        kind: type[Body],
        stream: bool | None,
        keywords: Mapping[str, Any],
        parser: AnswerParser[Any] | None = None,
    ) -> Any:
        generation = self._factory.generate(kind, {**keywords, "stream": stream})
        if stream:
            return open_stream(self._factory.connection, generation, parser)
        return parser.read(generation.wait()) if parser else generation.wait()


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

    @overload
    def parse(
        self,
        *,
        response_format: type[T],
        stream: Literal[False] | None = None,
        **keywords: Unpack[ParseKeywords],
    ) -> T: ...
    @overload
    def parse(
        self, *, response_format: type[T], stream: Literal[True], **keywords: Unpack[ParseKeywords]
    ) -> Stream[Partial[T]]: ...
    def parse(
        self,
        *,
        response_format: type[T],
        stream: bool | None = None,
        **keywords: Unpack[ParseKeywords],
    ) -> Any:
        """Answer with an instance of a msgspec Struct, a dataclass or a Pydantic model.

        With `stream=True`, this returns at once, and the stream has the object as it grows.
        """
        parser = AnswerParser(response_format)
        return self._create(ChatCompletionRequest, stream, _parse_request(parser, keywords), parser)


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

    @overload
    def create(
        self,
        *,
        encoding_format: Literal["float"] | None = None,
        **keywords: Unpack[EmbeddingKeywords],
    ) -> CreateEmbeddingResponse[list[float]]: ...
    @overload
    def create(
        self, *, encoding_format: Literal["base64"], **keywords: Unpack[EmbeddingKeywords]
    ) -> CreateEmbeddingResponse[str]: ...
    def create(
        self, *, encoding_format: str | None = None, **keywords: Unpack[EmbeddingKeywords]
    ) -> Any:
        request = {**keywords, "encoding_format": encoding_format}
        return self._factory.embed(request).wait()


class ChatResource:
    """`client.chat`, which holds `completions` as in the OpenAI SDK."""

    def __init__(self, factory: CallFactory) -> None:
        self.completions = ChatCompletions(factory)


class _AsyncResource:
    """The base of the async resources that have a `create` method."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    async def _create(
        self,
        kind: type[Body],
        stream: bool | None,
        keywords: Mapping[str, Any],
        parser: AnswerParser[Any] | None = None,
    ) -> Any:
        request = bridge_callbacks(keywords) | {"stream": stream}
        start = partial(self._factory.generate, kind)
        generation = await start_with_images(self._factory.connection, request, start)
        if stream:
            return await open_async_stream(self._factory.connection, generation, parser)
        answer = await generation.wait_async()
        return parser.read(answer) if parser else answer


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

    @overload
    async def parse(
        self,
        *,
        response_format: type[T],
        stream: Literal[False] | None = None,
        **keywords: Unpack[ParseKeywords],
    ) -> T: ...
    @overload
    async def parse(
        self, *, response_format: type[T], stream: Literal[True], **keywords: Unpack[ParseKeywords]
    ) -> AsyncStream[Partial[T]]: ...
    async def parse(
        self,
        *,
        response_format: type[T],
        stream: bool | None = None,
        **keywords: Unpack[ParseKeywords],
    ) -> Any:
        parser = AnswerParser(response_format)
        request = _parse_request(parser, keywords)
        return await self._create(ChatCompletionRequest, stream, request, parser)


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

    @overload
    async def create(
        self,
        *,
        encoding_format: Literal["float"] | None = None,
        **keywords: Unpack[EmbeddingKeywords],
    ) -> CreateEmbeddingResponse[list[float]]: ...
    @overload
    async def create(
        self, *, encoding_format: Literal["base64"], **keywords: Unpack[EmbeddingKeywords]
    ) -> CreateEmbeddingResponse[str]: ...
    async def create(
        self, *, encoding_format: str | None = None, **keywords: Unpack[EmbeddingKeywords]
    ) -> Any:
        request = {**keywords, "encoding_format": encoding_format}
        return await self._factory.embed(bridge_callbacks(request)).wait_async()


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
