"""Runs image encoding and tools off an async caller's event loop, and awaits its callbacks."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

from stoker.core.call import Call, InterruptWatch
from stoker.core.cancellation import CancelScope, raise_if_cancelled
from stoker.core.connection import Connection
from stoker.core.images import encode_images, find_images

T = TypeVar("T")
C = TypeVar("C", bound=Call[Any])


async def run_on_thread(function: Callable[[], T]) -> T:
    """Run a blocking function on a thread.

    If the task is cancelled, the function's client calls are cancelled too. The function itself
    cannot be interrupted: it finishes, and its result is discarded.
    """
    import anyio.to_thread

    scope = CancelScope()
    try:
        return await anyio.to_thread.run_sync(scope.run, function, abandon_on_cancel=True)
    finally:
        scope.cancel()


async def run_tool(function: Callable[[], object]) -> object:
    """Call a function on a thread, and await its result if that is a coroutine."""
    import anyio.lowlevel

    # The list hides a coroutine from trio, which refuses one as the result of a thread.
    [result] = await run_on_thread(lambda: [function()])
    if not isinstance(result, Awaitable):
        return result
    try:
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise_if_cancelled()
    except BaseException:
        if isinstance(result, Coroutine):
            result.close()
        raise
    return await result


async def start_with_images(connection: Connection, request: Any, start: Callable[[Any], C]) -> C:
    """Encode a request's images on a thread, and then start its call.

    If the request has no images, the call starts without yielding to the event loop.
    """
    request, has_images = find_images(request)
    if not has_images:
        return start(request)
    with InterruptWatch(connection) as watch:
        encoded = await run_on_thread(partial(encode_images, request))
        return watch.start(partial(start, encoded))


def bridge_callback(callback: Any) -> Any:
    """Wrap a callback, so that an awaitable that it returns runs on the caller's event loop.

    The callback itself still runs on its call's callback thread.
    """
    import anyio.from_thread
    import anyio.lowlevel

    token = anyio.lowlevel.current_token()

    async def await_result(result: Awaitable[object]) -> None:
        await result

    def bridge(argument: object) -> None:
        if isinstance(result := callback(argument), Awaitable):
            anyio.from_thread.run(await_result, result, token=token)

    return bridge if callable(callback) else callback


def bridge_callbacks(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {
        k: bridge_callback(value) if k.startswith("on_") else value for k, value in keywords.items()
    }
