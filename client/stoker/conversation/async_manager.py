"""A conversation on an event loop, which must not wait for an image to be encoded."""

from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from stoker.conversation.history import (
    History,
    to_metadata,
)
from stoker.conversation.manager import AnyTurn, ConversationManager
from stoker.core.async_support import run_on_thread
from stoker.core.call import InterruptWatch
from stoker.core.images import encode_images, find_images
from stoker_protocol.errors import InvalidRequestError


class AsyncConversationManager:
    """Wraps a `ConversationManager`, and encodes images on a thread instead of the event loop."""

    def __init__(
        self, manager: ConversationManager, system: str | None, messages: Iterable[object] | None
    ) -> None:
        self.connection = manager.connection
        self._manager = manager
        self._changes = _ChangeQueue()
        self._is_initialised = False
        copied, has_images = find_images(messages)

        def initialise() -> None:
            manager.replace(History.of(system, copied))
            self._is_initialised = True

        self._changes.apply(initialise, slow=has_images)

    @property
    def history(self) -> History:
        self._changes.wait()
        return self._initialised_manager().history

    @property
    def pending_answer(self) -> str | None:
        self._changes.wait()
        return self._initialised_manager().pending_answer

    @property
    def metadata(self) -> dict[str, Any]:
        return self._manager.metadata

    async def ready(self) -> ConversationManager:
        """Wait for all queued changes, and return the wrapped manager."""
        await self._changes
        return self._initialised_manager()

    async def send(self, content: object, stream: bool, keywords: Mapping[str, Any]) -> AnyTurn:
        with InterruptWatch(self.connection) as watch:
            messages, has_images = find_images([{"content": content}])
            if has_images:
                messages = await run_on_thread(partial(encode_images, messages))
            send = partial((await self.ready()).send, messages[0]["content"], stream, keywords)
            return watch.start(send)

    async def regenerate(self, stream: bool, keywords: Mapping[str, Any]) -> AnyTurn:
        with InterruptWatch(self.connection) as watch:
            return watch.start(partial((await self.ready()).regenerate, stream, keywords))

    def set_system(self, system: str | None) -> None:
        self._changes.apply(partial(self._manager.set_system, system), slow=False)

    def annotate(self, index: int, metadata: object) -> None:
        self._changes.apply(
            partial(self._manager.annotate, index, to_metadata(metadata)), slow=False
        )

    def edit(self, index: int, content: object) -> Awaitable[None]:
        [message], has_images = find_images([{"content": content}])
        self._changes.apply(partial(self._manager.edit, index, message["content"]), slow=has_images)
        return self._changes

    def _initialised_manager(self) -> ConversationManager:
        if not self._is_initialised:
            reason = "The conversation's first messages were refused. Begin another."
            raise InvalidRequestError(reason, param="messages")
        return self._manager


class _ChangeQueue:
    """Applies history changes in order. A failed change raises in the next caller that waits."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "stoker-images")
        self._futures: deque[Future[None]] = deque()

    def apply(self, change: Callable[[], None], *, slow: bool) -> None:
        """Apply a change at once, or on the thread if it is slow or others are still running."""
        if slow or self._running():
            self._futures.append(self._executor.submit(change))
        else:
            self.wait()
            change()

    def wait(self) -> None:
        for future in list(self._futures):
            error = future.exception()
            with suppress(ValueError):  # Another thread has already removed it.
                self._futures.remove(future)
            if error:
                raise error

    def __await__(self) -> Generator[Any, None, None]:
        while running := self._running():
            yield from run_on_thread(running[-1].exception).__await__()
        self.wait()

    def _running(self) -> list[Future[None]]:
        return [each for each in list(self._futures) if not each.done()]
