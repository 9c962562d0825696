"""The store's requests: list, describe, pull and delete."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker_engine.jobs import attended, on_new_thread
from stoker_engine.pool.budget import Need
from stoker_engine.pool.entry import Wanted
from stoker_engine.pool.pool import ModelPool
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.store.files import open_gguf
from stoker_engine.store.report import Report
from stoker_protocol.errors import AccessDeniedError, StokerError
from stoker_protocol.inventory import StoredModel

_CONTEXT_ALLOWANCE = 1.1  # Until a model's header can be read, its context is a guess.


class Inventory:
    def __init__(self, pool: ModelPool, catalogue: Catalogue) -> None:
        self._pool, self._catalogue = pool, catalogue

    async def list(self) -> list[StoredModel]:
        """A remote client sees only the operator's models."""
        if self._catalogue.remote:
            return [await self.describe(each) for each in self._catalogue.offered()]
        models = await on_new_thread(self._pool.store.inventory)
        for model in models:
            model.fits = self._pool.could_hold(_guess(model))
        return models

    async def describe(self, wanted: Wanted) -> StoredModel:
        model = await on_new_thread(partial(self._pool.store.describe, wanted.source))
        need = _guess(model)
        if model.stored and (path := model.path):
            with suppress(StokerError):  # What is wrong with the file, a load will say.
                need = await on_new_thread(
                    lambda: Need.of(open_gguf(Path(path)), wanted.load_options)
                )
        model.fits = self._pool.could_hold(need)
        if self._catalogue.remote:
            model.id, model.path = wanted.name, None
        return model

    async def pull(self, wanted: Wanted, report: Report) -> StoredModel:
        self._refuse_remote("pull")
        await self._pool.fetch(wanted, report, look_again=True)
        return await self.describe(wanted)

    async def delete(self, wanted: Wanted, report: Report) -> None:
        self._refuse_remote("delete")
        store = self._pool.store
        if stored := await on_new_thread(partial(store.stored_copy, wanted.source)):
            await self._pool.evict(stored)
        await attended(partial(store.delete, wanted.source), report)

    def _refuse_remote(self, verb: str) -> None:
        if self._catalogue.remote:
            raise AccessDeniedError(f"A remote client may not {verb} a model")


def _guess(model: StoredModel) -> Need:
    size = int(model.size * _CONTEXT_ALLOWANCE)
    return Need(size, size)
