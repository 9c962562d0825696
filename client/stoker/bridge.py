"""Lets an async caller give async callbacks."""

from collections.abc import Awaitable, Mapping
from typing import Any


def bridged(callback: Any) -> Any:
    """A callback runs on its call's thread. What it returns to await runs on the caller's loop."""
    import anyio.from_thread
    import anyio.lowlevel

    token = anyio.lowlevel.current_token()

    async def finish(result: Awaitable[object]) -> None:
        await result

    def bridge(argument: object) -> None:
        if isinstance(result := callback(argument), Awaitable):
            anyio.from_thread.run(finish, result, token=token)

    return bridge if callable(callback) else callback


def with_bridges(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {k: bridged(value) if k.startswith("on_") else value for k, value in keywords.items()}
