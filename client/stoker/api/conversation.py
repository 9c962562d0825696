"""The public conversation classes, blocking and async. `Conversation` documents each method."""

import copy
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from stoker.api.keywords import AttachKeywords
from stoker.api.keywords import ConversationKeywords as Keywords
from stoker.api.streams import AsyncStream, Stream, open_async_stream, open_stream
from stoker.config.paths import StrPath
from stoker.conversation.manager import AsyncConversationManager, ConversationManager
from stoker_protocol.completions import ChatCompletion, ChatCompletionChunk

Content = str | Iterable[Any]
ToolResults = Mapping[str, object]
K = TypeVar("K", ConversationManager, AsyncConversationManager)


class _ConversationBase(Generic[K]):
    """The read-only properties that `Conversation` and `AsyncConversation` share."""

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


class Conversation(_ConversationBase[ConversationManager]):
    """A chat from `client.conversation()`. Any thread may use it, one turn at a time."""

    def send(
        self,
        content: Content | None = None,
        *,
        tool_results: ToolResults | None = None,
        **keywords: Unpack[Keywords],
    ) -> ChatCompletion:
        """Add a user message, or tool results by call id, and return the model's answer."""
        answer: ChatCompletion = self._manager.send(content, tool_results, False, keywords).wait()
        return answer

    def stream(
        self,
        content: Content | None = None,
        *,
        tool_results: ToolResults | None = None,
        **keywords: Unpack[Keywords],
    ) -> Stream[ChatCompletionChunk]:
        """Like `send`, but return a stream at once. Its text is kept however the stream ends."""
        turn = self._manager.send(content, tool_results, True, keywords)
        return open_stream(self._manager.connection, turn)

    @overload
    def regenerate(
        self, *, stream: Literal[False] = False, **keywords: Unpack[Keywords]
    ) -> ChatCompletion: ...
    @overload
    def regenerate(
        self, *, stream: Literal[True], **keywords: Unpack[Keywords]
    ) -> Stream[ChatCompletionChunk]: ...
    def regenerate(self, *, stream: bool = False, **keywords: Unpack[Keywords]) -> Any:
        """Replace the last answer, or answer the last message if it has none."""
        turn = self._manager.regenerate(stream, keywords)
        return open_stream(self._manager.connection, turn) if stream else turn.wait()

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

    async def send(
        self,
        content: Content | None = None,
        *,
        tool_results: ToolResults | None = None,
        **keywords: Unpack[Keywords],
    ) -> ChatCompletion:
        turn = await self._manager.send(content, tool_results, False, keywords)
        answer: ChatCompletion = await turn.wait_async()
        return answer

    async def stream(
        self,
        content: Content | None = None,
        *,
        tool_results: ToolResults | None = None,
        **keywords: Unpack[Keywords],
    ) -> AsyncStream[ChatCompletionChunk]:
        turn = await self._manager.send(content, tool_results, True, keywords)
        return await open_async_stream(self._manager.connection, turn)

    @overload
    async def regenerate(
        self, *, stream: Literal[False] = False, **keywords: Unpack[Keywords]
    ) -> ChatCompletion: ...
    @overload
    async def regenerate(
        self, *, stream: Literal[True], **keywords: Unpack[Keywords]
    ) -> AsyncStream[ChatCompletionChunk]: ...
    async def regenerate(self, *, stream: bool = False, **keywords: Unpack[Keywords]) -> Any:
        turn = await self._manager.regenerate(stream, keywords)
        if stream:
            return await open_async_stream(self._manager.connection, turn)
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
