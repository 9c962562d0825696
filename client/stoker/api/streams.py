"""A streamed answer, to iterate with `for` or `async for`."""

from collections.abc import AsyncIterator, Awaitable, Generator, Iterator
from typing import Any, Generic, Self, TypeVar

from stoker.conversation.tool_turn import ToolTurn
from stoker.core.call import CallConnection
from stoker.core.cancellation import join_scope, raise_if_cancelled
from stoker.core.channels import ChannelClosedError
from stoker.core.durable import DurableCall
from stoker.core.generation import GenerationCall
from stoker.structured.typed_output import AnswerParser

C = TypeVar("C")

Generation = GenerationCall | ToolTurn


class _StreamBase:
    """Counts a stream's readers, and suspends its generation when the last loop ends."""

    def __init__(
        self,
        connection: CallConnection,
        generation: Generation,
        parser: AnswerParser[Any] | None = None,
    ) -> None:
        """With a `parser`, the stream has partial objects in place of chunks."""
        self._parser = parser
        self._connection = connection
        self._generation = generation
        self._suspended = False
        self._readers: list[None] = []
        """One item for each open loop or waiting read. A list is a lock-free counter."""
        join_scope(generation)

    @property
    def id(self) -> str:
        """The stream's id on the wire, and in the worker's log."""
        return self._generation.uuid

    def _interrupt(self) -> None:
        self._connection.post(self._generation.interrupt)

    def _item(self, chunk: Any) -> Any:
        """Return what the app gets for a chunk, or None to skip it."""
        return self._parser.add(chunk) if self._parser else chunk

    def _add_reader(self) -> None:
        # The reader's cancel scope may not be the one that started it.
        join_scope(self._generation)
        raise_if_cancelled()
        self._readers.append(None)
        if self._suspended:
            self._suspended = False
            self._connection.post(self._generation.resume)

    def _end_loop(self) -> None:
        self._readers.pop()
        if not self._readers and not self._generation.ended:
            self._suspended = True
            self._connection.post(self._generation.suspend)

    def __del__(self) -> None:
        # A stream with `on_token` keeps running even if the app drops its reference.
        if self._suspended or self._generation.on_token is None:
            self._generation.cancel()


class Stream(_StreamBase, Generic[C]):
    """A streamed answer. Leaving a loop frees the worker, and a later loop resumes the answer."""

    def interrupt(self) -> None:
        """End the answer with `finish_reason="abort"`, keeping its text. Safe on any thread."""
        self._interrupt()

    def close(self) -> None:
        """Free the worker, and discard whatever has not been read."""
        self._generation.close()

    def __next__(self) -> C:
        self._add_reader()
        try:
            item: C | None = None
            while item is None:
                item = self._item(self._generation.read())
        except ChannelClosedError:
            raise StopIteration from None
        finally:
            self._readers.pop()
        return item

    def __iter__(self) -> Iterator[C]:
        self._add_reader()
        try:
            while (chunk := next(self, None)) is not None:
                yield chunk
        finally:
            self._end_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Done:
    """Returned by a method that takes effect at once, so that awaiting it is optional."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class AsyncStream(_StreamBase, Generic[C]):
    """A streamed answer. Leaving a loop frees the worker, and a later loop resumes the answer."""

    def interrupt(self) -> Done:
        """End the answer with `finish_reason="abort"`, keeping its text. Safe on any thread."""
        self._interrupt()
        return Done()

    def close(self) -> Done:
        """Free the worker, and discard whatever has not been read."""
        self._generation.close()
        return Done()

    aclose = close

    async def __anext__(self) -> C:
        self._add_reader()
        try:
            item: C | None = None
            while item is None:
                item = self._item(await self._generation.read_async())
        except ChannelClosedError:
            raise StopAsyncIteration from None
        finally:
            self._readers.pop()
        return item

    def __aiter__(self) -> AsyncIterator[C]:
        return _AsyncStreamIterator(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def open_stream(
    connection: CallConnection, generation: Generation, parser: AnswerParser[Any] | None
) -> Stream[Any]:
    """Wait for a durable answer to be journaled, so that the app may then exit at any moment."""
    stream = Stream[Any](connection, generation, parser)
    if isinstance(generation, DurableCall):
        generation.wait_until_journaled()
    return stream


async def open_async_stream(
    connection: CallConnection, generation: Generation, parser: AnswerParser[Any] | None
) -> AsyncStream[Any]:
    stream = AsyncStream[Any](connection, generation, parser)
    if isinstance(generation, DurableCall):
        await generation.wait_until_journaled_async()
    return stream


class _AsyncStreamIterator(AsyncIterator[C]):
    """The iterator of one `async for` loop.

    An async generator would be finalised late, and trio would warn about it.
    """

    def __init__(self, stream: AsyncStream[C]) -> None:
        self._stream = stream
        stream._add_reader()

    def __anext__(self) -> Awaitable[C]:
        # This is not a coroutine, because a cancelled task's traceback would then keep the iterator
        # alive and delay `__del__`.
        return anext(self._stream)

    def __del__(self) -> None:
        self._stream._end_loop()
