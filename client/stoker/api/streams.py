"""A streamed answer, to iterate with `for` or `async for`."""

from collections.abc import AsyncIterator, Awaitable, Generator, Iterator
from typing import Generic, Self, TypeVar

from stoker.core.call import CallConnection
from stoker.core.cancellation import join_scope, raise_if_cancelled
from stoker.core.channels import ChannelClosedError
from stoker.core.generation import GenerationCall

C = TypeVar("C")


class _Handle:
    def __init__(self, connection: CallConnection, generation: GenerationCall) -> None:
        self._connection = connection
        self._generation = generation
        self._left = False
        self._readers: list[None] = []
        """One for each open loop or waiting read. A list counts safely, even in a finaliser."""
        join_scope(generation)

    @property
    def id(self) -> str:
        """The stream's id on the wire, and in the worker's log."""
        return self._generation.uuid

    def _interrupt(self) -> None:
        self._connection.post(self._generation.interrupt)

    def _close(self) -> None:
        self._generation.results.close(discard=True)
        self._generation.cancel()

    def _enter(self) -> None:
        join_scope(self._generation)  # It may be read in another scope than it was started in.
        raise_if_cancelled()
        self._readers.append(None)
        if self._left:
            self._left = False
            self._connection.post(self._generation.unsuspend)

    def _leave_loop(self) -> None:
        self._readers.pop()
        if not self._readers and not self._generation.ended:
            self._left = True
            self._connection.post(self._generation.suspend)

    def __del__(self) -> None:
        # With `on_token`, an app has no need to keep the stream.
        if self._left or self._generation.on_token is None:
            self._generation.cancel()


class Stream(_Handle, Generic[C]):
    """Leaving a loop over it frees the worker. A later loop carries on where that one stopped."""

    def interrupt(self) -> None:
        """End the answer with `finish_reason="abort"`, keeping its text. Safe on any thread."""
        self._interrupt()

    def close(self) -> None:
        """Free the worker, and discard whatever has not been read."""
        self._close()

    def __next__(self) -> C:
        self._enter()
        try:
            chunk: C = self._generation.results.get()
        except ChannelClosedError:
            raise StopIteration from None
        finally:
            self._readers.pop()
        return chunk

    def __iter__(self) -> Iterator[C]:
        self._enter()
        try:
            while (chunk := next(self, None)) is not None:
                yield chunk
        finally:
            self._leave_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Done:
    """The result of what has already taken effect. Awaiting it is allowed, and not needed."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class AsyncStream(_Handle, Generic[C]):
    """Leaving a loop over it frees the worker. A later loop carries on where that one stopped."""

    def interrupt(self) -> Done:
        """End the answer with `finish_reason="abort"`, keeping its text. Safe on any thread."""
        self._interrupt()
        return Done()

    def close(self) -> Done:
        """Free the worker, and discard whatever has not been read."""
        self._close()
        return Done()

    aclose = close

    async def __anext__(self) -> C:
        self._enter()
        try:
            chunk: C = await self._generation.results.aget()
        except ChannelClosedError:
            raise StopAsyncIteration from None
        finally:
            self._readers.pop()
        return chunk

    def __aiter__(self) -> AsyncIterator[C]:
        return _AsyncLoop(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class _AsyncLoop(AsyncIterator[C]):
    """One `async for`. An async generator would be cleaned up late, and on trio with a warning."""

    def __init__(self, stream: AsyncStream[C]) -> None:
        self._stream = stream
        stream._enter()

    def __anext__(self) -> Awaitable[C]:
        # As a coroutine, this would be kept alive by a cancelled task's traceback.
        return anext(self._stream)

    def __del__(self) -> None:
        self._stream._leave_loop()
