"""The store's requests: list, describe, pull and delete."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker_engine.pool.budget import MemoryEstimate
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.jobs import ProgressCallback, ThreadQuota, run_cancellable
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.store.files import open_gguf
from stoker_protocol.errors import AccessDeniedError, StokerError
from stoker_protocol.results import StoredModel

_CONTEXT_ALLOWANCE = 1.1  # Until a model's header can be read, its context is a guess.


class Inventory:
    def __init__(self, pool: ModelPool, catalogue: Catalogue) -> None:
        self._pool, self._catalogue = pool, catalogue

    async def list(self, threads: ThreadQuota) -> list[StoredModel]:
        """A remote client sees only the operator's models."""
        if self._catalogue.remote:
            return [await self.describe(each, threads) for each in self._catalogue.offered()]
        models = await threads.run(self._pool.store.list_models)
        paths = await threads.run(lambda: [*map(_real_path, models)])
        for model, path in zip(models, paths, strict=True):
            model.fits = self._pool.can_fit(_guess(model.size + model.download_size))
            model.loaded = self._pool.describe_file(path) if path else None
        return models

    async def describe(self, spec: ModelSpec, threads: ThreadQuota) -> StoredModel:
        def look(report: ProgressCallback) -> tuple[StoredModel, MemoryEstimate, Path | None]:
            model = self._pool.store.describe(spec.source, report)
            need = _guess(model.size)
            if model.stored and model.path:
                with suppress(StokerError):  # What is wrong with the file, a load will say.
                    need = MemoryEstimate.for_model(open_gguf(Path(model.path)), spec.load_options)
            return model, need, _real_path(model)

        async with threads.slot():
            model, need, path = await run_cancellable(look, lambda *_: None)
        model.fits = self._pool.can_fit(need)
        model.loaded = self._pool.describe_file(path) if path else None
        if self._catalogue.remote:
            model.id, model.path = spec.name, None
        return model

    async def pull(
        self, spec: ModelSpec, threads: ThreadQuota, report: ProgressCallback
    ) -> StoredModel:
        self._refuse_remote("pull")
        await self._pool.fetch(spec, report, refresh=True)
        return await self.describe(spec, threads)

    async def delete(self, spec: ModelSpec, threads: ThreadQuota, report: ProgressCallback) -> None:
        self._refuse_remote("delete")
        store = self._pool.store
        if stored := await threads.run(partial(store.stored_path, spec.source)):
            await self._pool.evict_file(stored)
        async with threads.slot():
            await run_cancellable(partial(store.delete, spec.source), report)

    def _refuse_remote(self, verb: str) -> None:
        if self._catalogue.remote:
            raise AccessDeniedError(f"A remote client may not {verb} a model")


def _real_path(model: StoredModel) -> Path | None:
    return Path(model.path).resolve() if model.path else None


def _guess(weight_bytes: int) -> MemoryEstimate:
    size = int(weight_bytes * _CONTEXT_ALLOWANCE)
    return MemoryEstimate(size, size)
