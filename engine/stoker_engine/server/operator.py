"""Keeps the operator's models loaded, and changes them only for a set that loads too."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import anyio

from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.session import Session
from stoker_protocol.errors import StokerError
from stoker_protocol.options import CatalogueEntry, ChatOptions, with_defaults
from stoker_protocol.results import ModelInfo

Load = Callable[[Catalogue, Session, ModelSpec], Awaitable[ModelInfo]]


class Operator:
    def __init__(self, catalogue: Catalogue, pool: ModelPool, load: Load) -> None:
        self._catalogue, self._pool, self._load = catalogue, pool, load
        self._holder = Session()
        self._changing = anyio.Lock()

    async def start(self) -> None:
        async with self._changing:
            await self._pin(self._catalogue, self._holder)

    async def offer(self, entries: list[CatalogueEntry]) -> None:
        """The old models serve meanwhile, and leave early only if their memory is needed."""
        async with self._changing:
            proposed, holder = Catalogue(entries, remote=self._catalogue.remote), Session()
            self._pool.unpin(self._holder)
            try:
                await self._pin(proposed, holder)
            except StokerError:
                self._pool.unload(holder, None)
                with suppress(StokerError):
                    await self._pin(self._catalogue, self._holder)
                raise
            retired = set(self._catalogue.entries)
            self._catalogue.adopt(proposed)
            self._pool.unload(self._holder, None)
            self._pool.relabel(retired, proposed.offered())
            self._holder = holder

    async def _pin(self, catalogue: Catalogue, holder: Session) -> None:
        """One that has an engine is not pinned, as it may have to make way for that one's."""
        for spec in catalogue.offered():
            options = with_defaults(spec.options, ChatOptions(pinned=not spec.engine_spec))
            info = await self._load(catalogue, holder, replace(spec, load_options=options))
            if info.model_type == "embedding":
                catalogue.embedders.add(spec.name)
            if not spec.engine_spec:
                entry = catalogue.entries[spec.name]
                catalogue.aliases = dict.fromkeys(info.aliases, entry) | catalogue.aliases
