"""What `suspend` returns: a hold that keeps the worker suspended while this client lives."""

from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any, Self

from stoker.core.arguments import check_seconds
from stoker.core.call import ControlCall, new_id
from stoker.core.cancellation import join_scope
from stoker.core.channels import ChannelClosedError
from stoker.core.connection import Connection
from stoker.core.suspension import SuspendCall
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError, StokerError

# If no worker answers for this long, the next one ends the suspension itself, as nothing holds it.
_RESUME_TIMEOUT_SECONDS = 5.0


class _HoldBase:
    """Starts the calls that begin and end one suspension."""

    def __init__(self, connection: Connection, reason: str, timeout: float | None) -> None:
        if connection.fails_over:
            raise InvalidRequestError("To suspend a worker, connect to its endpoint alone")
        self.id = new_id()
        params = validate(
            {"suspensionId": self.id, "reason": reason, "held": True}, m.SuspendParams
        )
        self._connection = connection
        self._suspend_call = SuspendCall(connection, params, check_seconds(timeout))
        # This is created now, because a cancelled scope must be able to release its hold.
        request = partial(m.ResumeWorker, m.ResumeParams(self.id))
        self._resume_call = ControlCall(connection, request, list, _RESUME_TIMEOUT_SECONDS)
        self._started = self._released = False

    def _start(self) -> None:
        self._started = True
        self._connection.submit(self._suspend_call)
        join_scope(self._suspend_call)

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._suspend_call.cancel()
            self._connection.submit(self._resume_call)


class SuspensionHold(_HoldBase):
    """Keeps the worker suspended until `resume`, or the end of its `with` block or its client."""

    def __init__(self, connection: Connection, reason: str, timeout: float | None) -> None:
        super().__init__(connection, reason, timeout)
        try:
            self._start()
            self._suspend_call.results.get()
        except BaseException:
            self._release()
            raise

    def resume(self) -> None:
        """End this suspension. The worker goes on once every other has ended too."""
        self._release()
        with suppress(StokerError, ChannelClosedError):
            self._resume_call.results.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()


class AsyncSuspensionHold(_HoldBase):
    """Like `SuspensionHold`. It begins when it is awaited, or entered with `async with`."""

    async def resume(self) -> None:
        self._release()
        with suppress(StokerError, ChannelClosedError):
            await self._resume_call.results.aget()

    async def __aenter__(self) -> Self:
        if not self._started:
            try:
                self._start()
                await self._suspend_call.results.aget()
            except BaseException:
                self._release()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.resume()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()
