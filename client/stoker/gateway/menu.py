"""The models that HTTP callers may use, and whether they are loaded."""

import time

import anyio

from stoker.core.courier import log
from stoker.core.desk import Desk
from stoker.core.tasks import Load
from stoker_protocol.errors import ModelNotFoundError, StokerError, WorkerCrashedError
from stoker_protocol.messages import GetStatus, ReloadParams
from stoker_protocol.options import CatalogueEntry, ChatOptions
from stoker_protocol.results import Status

_LOOK_EVERY = 0.2
_RETRY_AFTER = 10.0


class Menu:
    def __init__(self, desk: Desk, entries: list[CatalogueEntry]) -> None:
        """With no entries, it offers what the worker's operator named."""
        self._desk = desk
        self._own = entries
        self._entries = entries or None
        self._loaded_on: int | None = None
        self._embedders: set[str] = set()
        self._created = int(time.time())

    @property
    def ready(self) -> bool:
        connection = self._desk.connection
        return connection.responsive and self._loaded_on == connection.restarts

    async def entries(self) -> list[CatalogueEntry]:
        return await self._look() if self._entries is None else self._entries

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
        return {
            "id": entry.model_id,
            "object": "model",
            "created": self._created,
            "owned_by": "stoker",
        }

    async def keep_loaded(self) -> None:
        """Have each new worker load the models before a caller needs them."""
        connection = self._desk.connection
        while True:
            try:
                if self._loaded_on != (worker := connection.restarts):
                    for entry in await self._look():
                        load = Load(connection, ReloadParams(*on_the_wire(entry)), None)
                        connection.submit(load)
                        if (await load.wait_async()).model_type == "embedding":
                            self._embedders.add(entry.model_id)
                    self._loaded_on = worker
                await anyio.sleep(_LOOK_EVERY)
            except WorkerCrashedError as error:
                return log.error("A model cannot be loaded: %s", error)
            except StokerError as error:
                if not connection.ended:  # Then the gateway has its own last word.
                    log.warning("The models are not loaded yet: %s", error)
                await anyio.sleep(_RETRY_AFTER if connection.online else _LOOK_EVERY)

    async def _look(self) -> list[CatalogueEntry]:
        names = (
            []
            if self._own
            else (await self._desk.ask(GetStatus, Status, None).wait_async()).catalogue
        )
        self._entries = self._own or [CatalogueEntry(name, name) for name in names]
        return self._entries


def on_the_wire(entry: CatalogueEntry) -> tuple[str, ChatOptions | None]:
    """An entry that a name and options cannot convey must be in the worker's own catalogue."""
    return (entry.source, entry.overrides) if entry.is_alias else (entry.model_id, None)
