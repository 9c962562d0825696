"""What the gateway needs of whatever is behind it: one worker, or a cluster of them."""

import time
from collections.abc import Awaitable, Callable

from stoker.core.connection import Connection
from stoker.core.desk import Desk
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.errors import ModelNotFoundError, StokerError
from stoker_protocol.messages import GetStatus
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import Body
from stoker_protocol.results import Status

_SECONDS_FOR_STATUS = 1.0

Attempt = Callable[[Connection], Awaitable[None]]
"""Serves a request on this connection, carrying on from any earlier attempt."""


def by_id(entries: list[CatalogueEntry]) -> list[CatalogueEntry]:
    """For a worker that has these entries itself, and must be asked for each by its id."""
    return [CatalogueEntry(each.model_id, each.model_id) for each in entries]


async def status_of(connection: Connection) -> Status | None:
    """Ask the worker now. None means that it has not answered within a second."""
    try:
        return await Desk(connection).ask(GetStatus, Status, _SECONDS_FOR_STATUS).wait_async()
    except StokerError:
        return None


class Upstream:
    restarts = 0
    is_one_worker = False

    def __init__(self) -> None:
        self._embedders: set[str] = set()
        self._created = int(time.time())

    async def serve(self, body: Body | EmbeddingRequest, attempt: Attempt) -> None:
        raise NotImplementedError

    async def entries(self) -> list[CatalogueEntry]:
        """The models that HTTP callers may use."""
        raise NotImplementedError

    async def why_not_ready(self) -> str | None:
        raise NotImplementedError

    async def status(self) -> Status | None:
        """That of its one worker, if that answers."""
        return None

    async def maintain(self) -> None:
        """Runs for as long as the gateway does."""

    async def find(self, name: str | None, *, embeds: bool = False) -> CatalogueEntry:
        """With no name, the first that is of the right type, as far as that is known."""
        entries = await self.entries()
        entries = sorted(entries, key=lambda each: (each.model_id in self._embedders) != embeds)
        if found := next((each for each in entries if name in (None, each.model_id)), None):
            return found
        offered = ", ".join(each.model_id for each in entries) or "none"
        message = f"The model {name!r} is not served here. The models are: {offered}"
        raise ModelNotFoundError(message, param="model")

    def describe(self, entry: CatalogueEntry) -> dict[str, object]:
        known = {"id": entry.model_id, "object": "model", "created": self._created}
        return known | {"owned_by": "stoker"}
