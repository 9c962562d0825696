"""The gateway's upstream when it has one connection, which outlasts the workers behind it."""

import anyio

from stoker.core.connection import Connection
from stoker.core.desk import Desk
from stoker.core.tasks import Load
from stoker.gateway.upstream import Attempt, Upstream, status_of
from stoker.logs import log
from stoker_protocol.errors import StokerError, WorkerCrashedError, WorkerUnavailableError
from stoker_protocol.messages import GetStatus, ReloadParams
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.results import Status

_POLL_SECONDS = 0.2
_RECHECK_SECONDS = 1.0  # Once its own models are loaded, the worker is asked less often.
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 10.0
_LONGEST_RETRY_SECONDS_AFTER_CRASH = 300.0  # Each try may kill a worker that others are using.


class OneWorker(Upstream):
    is_one_worker = True

    def __init__(self, connection: Connection, entries: list[CatalogueEntry]) -> None:
        super().__init__()
        self.connection = connection
        self._catalogue: list[CatalogueEntry] | None = None
        """The models of the worker's operator, as of its latest status."""
        self._loaded: tuple[int, list[CatalogueEntry]] | None = None
        """The latest models to have loaded, and the worker that has them, by its restart count."""
        self._recheck_at = 0.0
        self.offer(entries)

    def offer(self, entries: list[CatalogueEntry]) -> None:
        """With no entries, it offers what the worker's operator named."""
        self._own = entries
        self._proposed: list[CatalogueEntry] | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS

    def propose(self, entries: list[CatalogueEntry]) -> None:
        """Offer these once they have loaded, or at once if the present ones are not loaded."""
        if entries and self._is_loaded and self.connection.online:
            self._proposed = entries
        else:
            self.offer(entries)

    async def serve(self, body: object, attempt: Attempt) -> None:
        await attempt(self.connection)

    async def entries(self) -> list[CatalogueEntry]:
        if self._offered is None:
            await self._wait_for_status()
        return self._offered or []

    async def why_not_ready(self) -> str | None:
        if not self.connection.responsive or (status := await self.status()) is None:
            return "No worker answers"
        if not status.ready:
            return "The worker is loading its models, has stalled or is shutting down"
        return None if self._is_loaded else "The models are not loaded"

    async def status(self) -> Status | None:
        self.restarts = self.connection.restarts
        return await status_of(self.connection)

    async def maintain(self) -> None:
        """Follow the worker's catalogue, and have each new worker load the models in advance."""
        while True:
            try:
                if self._proposed:
                    await self._try_proposal(self._proposed)
                await self._load_offered()
            except WorkerUnavailableError as error:
                if not self.connection.ended:  # Then the gateway has its own last word.
                    log.warning("The models are not loaded yet: %s", error)
            except StokerError as error:
                self._postpone_retry(error)
            await anyio.sleep(_POLL_SECONDS)

    @property
    def _offered(self) -> list[CatalogueEntry] | None:
        return self._own or self._catalogue

    @property
    def _is_loaded(self) -> bool:
        return self._loaded == (self.connection.restarts, self._offered)

    async def _wait_for_status(self) -> Status:
        status = await Desk(self.connection).ask(GetStatus, Status, None).wait_async()
        dropped = {each.model_id for each in self._catalogue or ()} - set(status.catalogue)
        if any(each.on_the_wire[0] in dropped for each in self._own):
            # Under `stoker serve`, `offer` is about to replace them, so they are not loaded yet.
            self._loaded, self._retry_at = None, anyio.current_time() + _FIRST_RETRY_SECONDS
        self._catalogue = [CatalogueEntry(name, name) for name in status.catalogue]
        return status

    async def _load_offered(self) -> None:
        """A worker loads its operator's models first, and crashes in that are its supervisor's."""
        if self._own and self._is_loaded and anyio.current_time() < self._recheck_at:
            return
        self._recheck_at = anyio.current_time() + _RECHECK_SECONDS
        status = await self._wait_for_status()
        if status.ready and not self._is_loaded and anyio.current_time() >= self._retry_at:
            await self._load(self._offered or [])

    async def _try_proposal(self, entries: list[CatalogueEntry]) -> None:
        try:
            await self._load(entries)
        except WorkerUnavailableError:
            raise
        except StokerError as error:
            log.error("The models are not reloaded: %s", error)
            if self._proposed is entries:
                self._proposed = None
        else:
            if self._proposed is entries:  # Otherwise a later reload has replaced them.
                self.offer(entries)

    async def _load(self, entries: list[CatalogueEntry]) -> None:
        worker, embedders = self.connection.restarts, set()
        for entry in entries:
            load = Load(self.connection, ReloadParams(*entry.on_the_wire), None)
            self.connection.submit(load)
            if (await load.wait_async()).model_type == "embedding":
                embedders.add(entry.model_id)
        self._loaded, self._embedders = (worker, entries), embedders
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def _postpone_retry(self, error: StokerError) -> None:
        crashed = isinstance(error, WorkerCrashedError)
        longest = _LONGEST_RETRY_SECONDS_AFTER_CRASH if crashed else _LONGEST_RETRY_SECONDS
        seconds = min(self._retry_seconds, longest)
        self._retry_at, self._retry_seconds = anyio.current_time() + seconds, 2 * seconds
        if not self.connection.ended:
            log.warning("The models are not loaded yet: %s. Trying again in %g s.", error, seconds)
