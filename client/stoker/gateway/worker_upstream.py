"""A gateway's single worker: it keeps the served models loaded there, and downloads others."""

import asyncio
import time
from functools import partial
from typing import Any

import anyio

from stoker.core.call import Call, ControlCall, OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.connection import Connection
from stoker.core.logs import log
from stoker.core.unary import ReloadCall, UnaryCall
from stoker.gateway.adapter import StokerRequest
from stoker.gateway.upstream import Attempt, Upstream, fetch_status
from stoker_protocol.errors import (
    ModelNotFoundError,
    StokerError,
    WorkerCrashedError,
    WorkerUnavailableError,
)
from stoker_protocol.messages import (
    DescribeModel,
    EvictModel,
    GetStatus,
    PullModel,
    ReloadParams,
    StoreParams,
)
from stoker_protocol.model_names import RepoName
from stoker_protocol.options import CatalogueEntry, ChatOptions, with_defaults
from stoker_protocol.results import ModelInfo, Status, StoredModel

# The protocol has no message that announces a new catalogue or readiness, so the gateway asks.
# It asks less often when it serves its own list of models and they are loaded.
_STATUS_INTERVAL, _STATUS_INTERVAL_LOADED = 0.2, 1.0
_START_SECONDS = 5.0  # For this long after the start, a list of models waits for their details.
_FIRST_BACKOFF, _MAX_BACKOFF = 1.0, 10.0
_MAX_BACKOFF_AFTER_CRASH = 300.0  # Each retry may crash a worker that other clients are using.


class WorkerUpstream(Upstream):
    """One worker, through a connection that reconnects and resumes when the worker is replaced."""

    is_single_worker = True

    def __init__(
        self, connection: Connection, models: list[CatalogueEntry], allow_downloads: bool = False
    ) -> None:
        self.connection, self._allow_downloads = connection, allow_downloads
        self._download_infos: dict[str, ModelInfo] = {}
        self._worker_models: list[CatalogueEntry] | None = None
        """The worker's own catalogue, as of its latest status."""
        self._loaded: tuple[int, list[CatalogueEntry]] | None = None
        """The restart count of the worker that last loaded models, and those models."""
        self._changed = asyncio.Event()
        self._first_load_ended, self._started_at = asyncio.Event(), time.monotonic()
        self.set_models(models)

    def set_models(self, models: list[CatalogueEntry]) -> None:
        """Serve these models now. With an empty list, serve the worker's own catalogue."""
        self._own_models = models
        self._pending_models: list[CatalogueEntry] | None = None
        self._retry_at, self._backoff = 0.0, _FIRST_BACKOFF
        self._changed.set()

    def reload_models(self, models: list[CatalogueEntry]) -> None:
        """Like `set_models`, but if the current models work, keep them until these have loaded."""
        if models and self._is_loaded and self.connection.online:
            self._pending_models = models
            self._changed.set()
        else:
            self.set_models(models)

    async def run(self, body: StokerRequest, attempt: Attempt) -> None:
        await attempt(self.connection)

    async def models(self) -> list[CatalogueEntry]:
        if self._served_models is None:
            await self._refresh_catalogue()
        return self._served_models or []

    async def model_info(self, entry: CatalogueEntry) -> ModelInfo | None:
        with anyio.move_on_after(self._started_at + _START_SECONDS - time.monotonic()):
            await self._first_load_ended.wait()
        return await super().model_info(entry) or self._download_infos.get(entry.model_id)

    async def downloads(self) -> dict[str, StoredModel]:
        if not self._allow_downloads:
            return {}
        models = await CallFactory(self.connection).list_models(None).wait_async()
        return {each.id: each for each in models if each.stored and RepoName.parse(each.id)}

    async def describe_download(self, model_id: str) -> StoredModel | None:
        if model_id not in await self.downloads():
            return None
        call = UnaryCall(self.connection, DescribeModel, StoreParams(model_id), StoredModel)
        self.connection.submit(call)
        return await call.wait_async()

    async def load(self, entry: CatalogueEntry, options: ChatOptions | None = None) -> ModelInfo:
        info = await self._reload(entry, options)
        if not options and entry not in (self._served_models or ()):
            self._download_infos[entry.model_id] = info
        return info

    def unload(self, entry: CatalogueEntry) -> Call[Any]:
        request = partial(EvictModel, StoreParams(entry.name_and_options[0]))
        self.connection.submit(call := ControlCall(self.connection, request, int))
        return call

    async def _download(self, name: str, on_progress: OnProgress) -> None:
        if not self._allow_downloads:
            return await super()._download(name, on_progress)
        if not (repo := RepoName.parse(name)):
            message = f"{name!r} is not a name on Hugging Face, such as hf.co/OWNER/REPO:QUANT"
            raise ModelNotFoundError(message, param="model")
        # Without the host, the worker would first try the name as a path of its own machine.
        params = StoreParams(str(repo) if repo.file else f"hf.co/{repo}")
        call = UnaryCall(self.connection, PullModel, params, StoredModel, None, on_progress)
        self.connection.submit(call)
        self._download_infos.pop((await call.wait_async()).id, None)

    async def why_not_ready(self) -> str | None:
        if not self.connection.responsive or (status := await self.status()) is None:
            return "No worker answers"
        if status.suspensions:  # This needs no API key, so it does not give the reason.
            return "The worker is suspended"
        if not status.ready:
            return "The worker is loading its models, has stalled or is shutting down"
        return None if self._is_loaded else "The models are not loaded"

    @property
    def suspended(self) -> bool:
        return bool(self.connection.suspensions)

    @property
    def journal_connection(self) -> Connection:
        return self.connection

    async def status(self) -> Status | None:
        self.restarts = self.connection.restarts
        return await fetch_status(self.connection)

    async def maintain(self) -> None:
        """Follow the worker's catalogue, and load the served models on each new worker."""
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._changed.set)
        unsubscribe = self.connection.subscribe("back", wake)
        try:
            while True:
                self._changed.clear()
                await self._sync_models()
                settled = self._own_models and self._is_loaded
                with anyio.move_on_after(_STATUS_INTERVAL_LOADED if settled else _STATUS_INTERVAL):
                    await self._changed.wait()
        finally:
            unsubscribe()

    @property
    def _served_models(self) -> list[CatalogueEntry] | None:
        return self._own_models or self._worker_models

    @property
    def _is_loaded(self) -> bool:
        return self._loaded == (self.connection.restarts, self._served_models)

    async def _sync_models(self) -> None:
        try:
            if self._pending_models:
                await self._load_pending(self._pending_models)
            # A worker that is not ready is loading its own catalogue. Waiting for that keeps a
            # crash in such a load from being counted against the gateway's request.
            status = await self._refresh_catalogue()
            if status.ready and not self._is_loaded and anyio.current_time() >= self._retry_at:
                await self._load(self._served_models or [])
        except WorkerUnavailableError as error:
            if not self.connection.ended:  # At shutdown, the service reports the cause itself.
                log.warning("The models are not loaded yet: %s", error)
        except StokerError as error:
            self._back_off(error)

    async def _refresh_catalogue(self) -> Status:
        status = await CallFactory(self.connection).ask(GetStatus, Status, None).wait_async()
        removed = {each.model_id for each in self._worker_models or ()} - set(status.catalogue)
        if any(each.name_and_options[0] in removed for each in self._own_models):
            # Wait before loading them again: `stoker serve` is about to call `set_models`.
            self._loaded, self._retry_at = None, anyio.current_time() + _FIRST_BACKOFF
        self._worker_models = [CatalogueEntry(name, name) for name in status.catalogue]
        return status

    async def _load_pending(self, models: list[CatalogueEntry]) -> None:
        """A later reload may replace `_pending_models` meanwhile, and then that one counts."""
        try:
            await self._load(models)
        except WorkerUnavailableError:
            raise
        except StokerError as error:
            log.error("The models are not reloaded: %s", error)
            if self._pending_models is models:
                self._pending_models = None
        else:
            if self._pending_models is models:
                self.set_models(models)

    async def _load(self, models: list[CatalogueEntry]) -> None:
        restarts, infos = self.connection.restarts, {}
        try:
            for entry in models:
                infos[entry.model_id] = await self._reload(entry)
                # Until all have loaded, an id that is already served keeps its old model.
                self._infos = {**infos, **self._infos}
        finally:
            self._first_load_ended.set()
        self._loaded, self._infos, self._backoff = (restarts, models), infos, _FIRST_BACKOFF

    async def _reload(self, entry: CatalogueEntry, options: ChatOptions | None = None) -> ModelInfo:
        name, own_options = entry.name_and_options
        params = ReloadParams(name, with_defaults(options, own_options) if options else own_options)
        self.connection.submit(call := ReloadCall(self.connection, params, None))
        info: ModelInfo = await call.wait_async()
        return info

    def _back_off(self, error: StokerError) -> None:
        crashed = isinstance(error, WorkerCrashedError)
        seconds = min(self._backoff, _MAX_BACKOFF_AFTER_CRASH if crashed else _MAX_BACKOFF)
        self._retry_at, self._backoff = anyio.current_time() + seconds, 2 * seconds
        if not self.connection.ended:
            log.warning("The models are not loaded yet: %s. Trying again in %g s.", error, seconds)
