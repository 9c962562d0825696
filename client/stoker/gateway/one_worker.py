"""The gateway's upstream when it has one connection, which outlasts the workers behind it."""

from contextlib import suppress

import anyio

from stoker.core.connection import Connection
from stoker.core.desk import Desk
from stoker.core.tasks import Load
from stoker.gateway.upstream import Attempt, Upstream
from stoker.logs import log
from stoker_protocol.errors import StokerError, WorkerCrashedError
from stoker_protocol.messages import GetStatus, ReloadParams
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.results import Status

_LOOK_EVERY = 0.2
_RETRY_AFTER = 10.0
_SECONDS_FOR_STATUS = 1.0


class OneWorker(Upstream):
    is_one_worker = True

    def __init__(self, connection: Connection, entries: list[CatalogueEntry]) -> None:
        super().__init__()
        self.connection, self._desk = connection, Desk(connection)
        self.offer(entries)

    def offer(self, entries: list[CatalogueEntry]) -> None:
        """With no entries, it offers what the worker's operator named."""
        self._own, self._entries = entries, entries or None
        self._loaded_on: int | None = None

    async def serve(self, body: object, attempt: Attempt) -> None:
        await attempt(self.connection)

    async def entries(self) -> list[CatalogueEntry]:
        return await self._look() if self._entries is None else self._entries

    async def why_not_ready(self) -> str | None:
        if not self.connection.responsive:
            return "No worker answers"
        return None if self._loaded_on == self.connection.restarts else "The models are not loaded"

    async def status(self) -> Status | None:
        self.restarts = self.connection.restarts
        with suppress(StokerError):
            return await self._desk.ask(GetStatus, Status, _SECONDS_FOR_STATUS).wait_async()
        return None

    async def maintain(self) -> None:
        """Have each new worker load the models before a caller needs them."""
        connection = self.connection
        while True:
            try:
                if self._loaded_on != (worker := connection.restarts):
                    for entry in await self._look():
                        await self._load(entry)
                    self._loaded_on = worker
                await anyio.sleep(_LOOK_EVERY)
            except WorkerCrashedError as error:
                return log.error("A model cannot be loaded: %s", error)
            except StokerError as error:
                if not connection.ended:  # Then the gateway has its own last word.
                    log.warning("The models are not loaded yet: %s", error)
                await anyio.sleep(_RETRY_AFTER if connection.online else _LOOK_EVERY)

    async def _load(self, entry: CatalogueEntry) -> None:
        load = Load(self.connection, ReloadParams(*entry.on_the_wire), None)
        self.connection.submit(load)
        if (await load.wait_async()).model_type == "embedding":
            self._embedders.add(entry.model_id)

    async def _look(self) -> list[CatalogueEntry]:
        status = None if self._own else await self._desk.ask(GetStatus, Status, None).wait_async()
        self._entries = [CatalogueEntry(n, n) for n in status.catalogue] if status else self._own
        return self._entries
