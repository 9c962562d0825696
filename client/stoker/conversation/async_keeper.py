"""The keeper of an async conversation, which encodes images off the caller's event loop."""

from collections import deque
from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from stoker.api.async_support import on_thread
from stoker.api.keywords import Messages
from stoker.conversation.history import History
from stoker.conversation.keeper import Keeper
from stoker.core.generation import GenerationCall
from stoker.core.images import encode_images, find_images
from stoker.core.interrupts import InterruptWatch
from stoker_protocol.errors import InvalidRequestError


class AsyncKeeper:
    """Wraps a `Keeper`. A change with images is made on a thread, and later calls wait for it."""

    def __init__(self, keeper: Keeper, system: str | None, messages: Messages | None) -> None:
        self.connection = keeper.connection
        self._keeper = keeper
        self._changes = _ChangeQueue()
        self._has_begun = False
        listed, has_images = find_images(messages)

        def begin() -> None:
            keeper.replace(History.of(system, listed))
            self._has_begun = True

        self._changes.apply(begin, slow=has_images)

    @property
    def history(self) -> History:
        self._changes.wait()
        return self._begun().history

    async def ready(self) -> Keeper:
        """The keeper, once every earlier change has been made."""
        await self._changes
        return self._begun()

    async def send(
        self,
        content: object,
        tool_results: Mapping[str, object] | None,
        stream: bool,
        keywords: Mapping[str, Any],
    ) -> GenerationCall:
        with InterruptWatch(self.connection) as watch:
            messages, has_images = find_images([{"content": content}])
            if has_images:
                messages = await on_thread(partial(encode_images, messages))
            send = partial((await self.ready()).send, messages[0]["content"], tool_results)
            return watch.start(partial(send, stream, keywords))

    async def regenerate(self, stream: bool, keywords: Mapping[str, Any]) -> GenerationCall:
        with InterruptWatch(self.connection) as watch:
            return watch.start(partial((await self.ready()).regenerate, stream, keywords))

    def edit(self, index: int, content: object) -> Awaitable[None]:
        [message], has_images = find_images([{"content": content}])
        self._changes.apply(partial(self._keeper.edit, index, message["content"]), slow=has_images)
        return self._changes

    def _begun(self) -> Keeper:
        if not self._has_begun:
            reason = "The conversation's first messages were refused. Begin another."
            raise InvalidRequestError(reason, param="messages")
        return self._keeper


class _ChangeQueue:
    """Applies changes in order. Whoever next waits for a change that failed gets its error."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "stoker-images")
        self._futures: deque[Future[None]] = deque()

    def apply(self, change: Callable[[], None], *, slow: bool) -> None:
        """A quick change with none running before it is made at once, and raises here."""
        if slow or self._running():
            self._futures.append(self._executor.submit(change))
        else:
            self.wait()
            change()

    def wait(self) -> None:
        for future in list(self._futures):
            error = future.exception()
            with suppress(ValueError):  # Another thread has waited for it too.
                self._futures.remove(future)
            if error:
                raise error

    def __await__(self) -> Generator[Any, None, None]:
        while running := self._running():
            yield from on_thread(running[-1].exception).__await__()
        self.wait()

    def _running(self) -> list[Future[None]]:
        return [each for each in list(self._futures) if not each.done()]
