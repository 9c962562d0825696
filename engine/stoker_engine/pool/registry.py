"""The list of loaded models. Only the worker's event loop changes it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.pool.entry import ModelSpec, PoolEntry
from stoker_engine.runtime.logs import log
from stoker_engine.store.files import ModelFiles


class ModelRegistry:
    """Finds, adds and evicts the pool's entries. The oldest comes first."""

    def __init__(self, decode_loop: DecodeLoop) -> None:
        self.changed = asyncio.Event()
        """Set, and then replaced, at each change that could make room for a waiting load."""
        self._decode_loop = decode_loop
        self._entries: list[PoolEntry] = []
        self._being_replaced: list[PoolEntry] = []
        self._freeing: set[asyncio.Event] = set()
        """One event for each evicted model whose memory has not been freed yet."""

    def __iter__(self) -> Iterator[PoolEntry]:
        """Iterate over a copy of the list, so that entries can be evicted meanwhile."""
        return iter(list(self._entries))

    @property
    def with_owners(self) -> list[PoolEntry]:
        """The entries, and any evicted one whose owners are waiting for its successor."""
        return [*dict.fromkeys(self._entries + self._being_replaced)]

    def add(self, entry: PoolEntry) -> None:
        self._entries.append(entry)
        self._decode_loop.counters.loads += 1
        self.evict_unneeded()

    def find(self, files: ModelFiles, spec: ModelSpec) -> PoolEntry | None:
        copies = self._copies(files, spec)
        return next((each for each in copies if each.model.satisfies(spec.load_options)), None)

    def find_outgrown(self, files: ModelFiles, spec: ModelSpec) -> PoolEntry | None:
        """Find a copy that differs from what the spec asks for only in its smaller context."""
        copies = self._copies(files, spec)
        return next((each for each in copies if each.model.is_outgrown_by(spec.load_options)), None)

    @contextmanager
    def replacing(self, old: PoolEntry) -> Iterator[Callable[[PoolEntry], None]]:
        """Keep an entry's owners past its eviction. Yields the function that adds its successor."""

        def add_successor(new: PoolEntry) -> None:
            new.spec, new.owners, new.sources = old.spec, old.owners, old.sources | new.sources
            new.model.inherit_default_size(old.model)
            self.add(new)

        self._being_replaced.append(old)
        try:
            yield add_successor
        finally:
            self._being_replaced.remove(old)

    def assign_source(
        self, entry: PoolEntry, source: str, files: ModelFiles, *, take_owners: bool
    ) -> None:
        """Map a name to this entry. It may have named other files, such as a link's old target."""
        for other in self._entries:
            same_request = source in other.sources and other.has_adapters(files.requested_adapters)
            if same_request and other.files != files:
                other.sources.remove(source)
                if take_owners and not other.sources:
                    entry.owners = other.owners | entry.owners
                    other.owners, other.unload_requested = {}, True
        entry.add_source(source, files)

    async def evict_and_wait(self, entries: list[PoolEntry]) -> None:
        """Evict these models, and wait until the memory of every evicted model is free."""
        for entry in entries:
            self.evict(entry)
        for freed in list(self._freeing):
            await freed.wait()

    def evict(self, entry: PoolEntry) -> None:
        def on_freed() -> None:
            self._freeing.remove(freed)
            freed.set()

        self._entries.remove(entry)
        entry.admit_waiting()
        self.notify_change()
        self._freeing.add(freed := asyncio.Event())
        self._decode_loop.unload_model(entry.model, on_freed)
        log.info("Unloaded %s", entry.name)

    def evict_unneeded(self) -> None:
        """Evict the idle models that have been unloaded, or replaced by a later load."""
        for entry in self:
            replacement = self._replacement_for(entry)
            unloaded = entry.unload_forced or (entry.unload_requested and not entry.owners)
            if entry.users == 0 and (replacement or unloaded):
                if replacement:
                    replacement.owners = entry.owners | replacement.owners
                    replacement.sources |= entry.sources
                self.evict(entry)
        self.notify_change()

    def notify_change(self) -> None:
        """Wake the loads that wait for room, so that they choose their victims again."""
        self.changed.set()
        self.changed = asyncio.Event()

    def _copies(self, files: ModelFiles, spec: ModelSpec) -> Iterator[PoolEntry]:
        """Yield the entries of these files that do the spec's task, the newest first."""
        for entry in reversed(self._entries):
            model = entry.model
            same_task = model.only_embeds or (model.type == "embedding") == spec.embeds
            same_draft = not spec.draft_model or model.files.draft == files.draft
            if model.files == files and same_draft and same_task:
                yield entry

    def _replacement_for(self, entry: PoolEntry) -> PoolEntry | None:
        """A later load of the same path that has newer content, or can serve the same requests."""
        old = entry.model
        for later in self._entries[self._entries.index(entry) + 1 :]:
            new = later.model
            serves = new.satisfies(old.options) and new.type == old.type
            same_paths = (new.files.paths, new.files.adapters) == (
                old.files.paths,
                old.files.adapters,
            )
            if same_paths and (new.files != old.files or serves):
                return later
        return None
