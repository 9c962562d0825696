"""The public conversation classes, blocking and async. `Conversation` documents each method."""

import copy
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from stoker.api.keywords import AttachKeywords, Format
from stoker.api.keywords import RegenerateKeywords as Regenerate
from stoker.api.keywords import SendKeywords as Send
from stoker.api.streams import AsyncStream, Stream, open_async_stream, open_stream
from stoker.config.paths import StrPath
from stoker.conversation.async_manager import AsyncConversationManager
from stoker.conversation.manager import ConversationManager
from stoker.structured.typed_output import Partial
from stoker_protocol.completions import ChatCompletion, ChatCompletionChunk

Content = str | Iterable[Any]
T = TypeVar("T")
K = TypeVar("K", ConversationManager, AsyncConversationManager)


class _ConversationBase(Generic[K]):
    """The members that `Conversation` and `AsyncConversation` share."""

    def __init__(self, manager: K) -> None:
        self._manager: K = manager

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the whole history, including the partial answer of an open turn."""
        return copy.deepcopy(list(self._manager.history.messages))

    @property
    def dropped(self) -> list[dict[str, Any]]:
        """The messages that the sliding window no longer sends to the model."""
        return copy.deepcopy(self._manager.history.dropped)

    @property
    def pending_answer(self) -> str | None:
        """The name of a durable answer that has not been read to its end. `resume` streams it."""
        return self._manager.pending_answer

    @property
    def system(self) -> str | None:
        """The system prompt. Setting it keeps the rest of the chat, and None removes it."""
        return self._manager.history.system

    @system.setter
    def system(self, system: str | None) -> None:
        self._manager.set_system(system)

    @property
    def metadata(self) -> dict[str, Any]:
        """The app's own data about the chat, to change in place. It is saved, and never sent."""
        return self._manager.metadata

    def annotate(self, index: int, metadata: Mapping[str, Any]) -> None:
        """Add keys to `messages[index]["metadata"]`, even during a turn."""
        self._manager.annotate(index, metadata)


class Conversation(_ConversationBase[ConversationManager]):
    """A chat from `client.conversation()`. Any thread may use it, one turn at a time."""

    @overload
    def send(
        self, content: Content | None = None, **keywords: Unpack[Send[Format]]
    ) -> ChatCompletion: ...
    @overload
    def send(self, content: Content | None = None, **keywords: Unpack[Send[type[T]]]) -> T: ...
    def send(self, content: Content | None = None, **keywords: Unpack[Send[Any]]) -> Any:
        """Add a user message, or tool results by call id, and return the model's answer.

        With a type as `response_format`, the answer is an instance of it, as from `parse`.
        """
        turn = self._manager.send(content, False, keywords)
        return turn.wait()

    @overload
    def stream(
        self, content: Content | None = None, **keywords: Unpack[Send[Format]]
    ) -> Stream[ChatCompletionChunk]: ...
    @overload
    def stream(
        self, content: Content | None = None, **keywords: Unpack[Send[type[T]]]
    ) -> Stream[Partial[T]]: ...
    def stream(self, content: Content | None = None, **keywords: Unpack[Send[Any]]) -> Stream[Any]:
        """Like `send`, but return a stream at once. Its text is kept however the stream ends."""
        turn = self._manager.send(content, True, keywords)
        return open_stream(self._manager.connection, turn, turn.parser)

    @overload
    def regenerate(
        self, *, stream: Literal[False] = False, **keywords: Unpack[Regenerate[Format]]
    ) -> ChatCompletion: ...
    @overload
    def regenerate(
        self, *, stream: Literal[False] = False, **keywords: Unpack[Regenerate[type[T]]]
    ) -> T: ...
    @overload
    def regenerate(
        self, *, stream: Literal[True], **keywords: Unpack[Regenerate[Format]]
    ) -> Stream[ChatCompletionChunk]: ...
    @overload
    def regenerate(
        self, *, stream: Literal[True], **keywords: Unpack[Regenerate[type[T]]]
    ) -> Stream[Partial[T]]: ...
    def regenerate(self, *, stream: bool = False, **keywords: Unpack[Regenerate[Any]]) -> Any:
        """Replace the last answer, or answer the last message if it has none."""
        turn = self._manager.regenerate(stream, keywords)
        if stream:
            return open_stream(self._manager.connection, turn, turn.parser)
        return turn.wait()

    def resume(self, **keywords: Unpack[AttachKeywords]) -> Stream[ChatCompletionChunk]:
        """Stream the pending answer from its first chunk, as the last message."""
        return Stream(self._manager.connection, self._manager.resume(keywords))

    def edit(self, index: int, content: Content) -> None:
        """Replace the content of `messages[index]`, and remove all later messages."""
        self._manager.edit(index, content)

    def save(self, path: StrPath) -> None:
        """Write the history as JSON, atomically."""
        self._manager.save(path)

    def load(self, path: StrPath) -> Self:
        """Replace the history, system prompt included, with a saved one.

        If it was saved during a durable answer, the last message goes on growing.
        """
        self._manager.load(path)
        return self


class AsyncConversation(_ConversationBase[AsyncConversationManager]):
    """A chat from `client.aio.conversation()`."""

    @overload
    async def send(
        self, content: Content | None = None, **keywords: Unpack[Send[Format]]
    ) -> ChatCompletion: ...
    @overload
    async def send(
        self, content: Content | None = None, **keywords: Unpack[Send[type[T]]]
    ) -> T: ...
    async def send(self, content: Content | None = None, **keywords: Unpack[Send[Any]]) -> Any:
        turn = await self._manager.send(content, False, keywords)
        return await turn.wait_async()

    @overload
    async def stream(
        self, content: Content | None = None, **keywords: Unpack[Send[Format]]
    ) -> AsyncStream[ChatCompletionChunk]: ...
    @overload
    async def stream(
        self, content: Content | None = None, **keywords: Unpack[Send[type[T]]]
    ) -> AsyncStream[Partial[T]]: ...
    async def stream(
        self, content: Content | None = None, **keywords: Unpack[Send[Any]]
    ) -> AsyncStream[Any]:
        turn = await self._manager.send(content, True, keywords)
        return await open_async_stream(self._manager.connection, turn, turn.parser)

    @overload
    async def regenerate(
        self, *, stream: Literal[False] = False, **keywords: Unpack[Regenerate[Format]]
    ) -> ChatCompletion: ...
    @overload
    async def regenerate(
        self, *, stream: Literal[False] = False, **keywords: Unpack[Regenerate[type[T]]]
    ) -> T: ...
    @overload
    async def regenerate(
        self, *, stream: Literal[True], **keywords: Unpack[Regenerate[Format]]
    ) -> AsyncStream[ChatCompletionChunk]: ...
    @overload
    async def regenerate(
        self, *, stream: Literal[True], **keywords: Unpack[Regenerate[type[T]]]
    ) -> AsyncStream[Partial[T]]: ...
    async def regenerate(self, *, stream: bool = False, **keywords: Unpack[Regenerate[Any]]) -> Any:
        turn = await self._manager.regenerate(stream, keywords)
        if stream:
            return await open_async_stream(self._manager.connection, turn, turn.parser)
        return await turn.wait_async()

    async def resume(self, **keywords: Unpack[AttachKeywords]) -> AsyncStream[ChatCompletionChunk]:
        return AsyncStream(self._manager.connection, (await self._manager.ready()).resume(keywords))

    def edit(self, index: int, content: Content) -> Awaitable[None]:
        """Awaiting the result is optional, because every later call waits for the edit."""
        return self._manager.edit(index, content)

    async def save(self, path: StrPath) -> None:
        import anyio.to_thread

        manager = await self._manager.ready()
        await anyio.to_thread.run_sync(manager.save, path)

    async def load(self, path: StrPath) -> Self:
        import anyio.to_thread

        manager = await self._manager.ready()
        await anyio.to_thread.run_sync(manager.load, path)
        return self
