"""The loaded models, and who holds each. Runs on the event loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import anyio

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.jobs import Job, Jobs, on_new_thread
from stoker_engine.logs import log
from stoker_engine.model import LOAD_OPTIONS, Model
from stoker_engine.store.files import ModelFiles
from stoker_engine.store.report import Report
from stoker_engine.store.store import Store
from stoker_protocol.errors import AbortedError, AccessDeniedError
from stoker_protocol.options import ChatOptions
from stoker_protocol.results import ModelInfo

_LOAD_STEPS = 100


@dataclass(frozen=True)
class Wanted:
    """A model as a client asked for it, with any catalogue entry applied."""

    name: str
    source: str
    options: ChatOptions
    load_options: ChatOptions
    """For a remote client these are the operator's: it must not cause a second, larger copy."""


@dataclass(eq=False)
class _Entry:
    model: Model
    name: str
    sources: set[str]
    users: int = 0
    """Requests that are using it now."""
    owners: set[object] = field(default_factory=set)
    """Clients that have used it and not unloaded it."""
    unwanted: bool = False


class ModelPool:
    def __init__(self, store: Store, decode_loop: DecodeLoop, threads: int | None) -> None:
        self._store = store
        self._decode_loop = decode_loop
        self._threads = threads
        self._entries: list[_Entry] = []
        self._fetches: Jobs[ModelFiles] = Jobs()
        self._loads: Jobs[None] = Jobs()
        # Each load sizes its context to the memory that the last one left.
        self._loading = anyio.Lock()

    def describe(self) -> list[ModelInfo]:
        return [entry.model.describe(entry.name) for entry in self._entries]

    async def fetch(self, wanted: Wanted, report: Report, *, look_again: bool) -> ModelFiles:
        """Find, download or import the files. `look_again` notices that a loaded file changed."""
        known = [entry for entry in self._entries if wanted.source in entry.sources]
        if known and not look_again:
            return known[-1].model.files

        async def work(job: Job[ModelFiles]) -> ModelFiles:
            return await on_new_thread(partial(self._store.fetch, wanted.source, job.report))

        return await self._fetches.share(wanted.source, work, report)

    @asynccontextmanager
    async def use(
        self, wanted: Wanted, files: ModelFiles, owner: object, report: Report, *, announce: bool
    ) -> AsyncIterator[Model]:
        """Hold a model that satisfies the options, loading one if there is none.

        With `announce`, one that is there already is reported as if it had been loaded.
        """
        options = wanted.load_options
        key = (files, repr([getattr(options, name) for name in LOAD_OPTIONS]))
        while (entry := self._find(files, options)) is None:
            await self._loads.share(key, partial(self._load, wanted, files), report)
            announce = True
        if not entry.model.satisfies(wanted.options):
            raise AccessDeniedError(
                f"Only the operator may change how {wanted.name} is loaded. Its context is"
                f" {entry.model.context_size} tokens."
            )
        if announce:
            report("load", _LOAD_STEPS, _LOAD_STEPS)
            for warning in entry.model.describe(wanted.name, wanted.options).warnings:
                log.warning("%s: %s", wanted.name, warning)
        for other in self._entries:
            if other.model.files != files:
                other.sources.discard(wanted.source)
        entry.sources.add(wanted.source)
        entry.owners.add(owner)
        entry.unwanted = False
        entry.users += 1
        try:
            yield entry.model
        finally:
            entry.users -= 1
            self._collect()

    def unload(self, owner: object, source: str | None) -> None:
        """The model goes once no request uses it and no other client holds it."""
        for entry in self._entries:
            if source in entry.sources or (source is None and owner in entry.owners):
                entry.unwanted = True
                entry.owners.discard(owner)
        self._collect()

    def forget(self, owner: object) -> None:
        """A client has gone. Its models stay warm for the next, unless someone unloaded them."""
        for entry in self._entries:
            entry.owners.discard(owner)
        self._collect()

    def _find(self, files: ModelFiles, options: ChatOptions) -> _Entry | None:
        same = (entry for entry in reversed(self._entries) if entry.model.files == files)
        return next((entry for entry in same if entry.model.satisfies(options)), None)

    async def _load(self, wanted: Wanted, files: ModelFiles, job: Job[None]) -> None:
        if self._loading.locked():
            job.report("queue", 0, 1)
        async with self._loading:
            if self._find(files, wanted.load_options):
                return
            job.report("load", 0, _LOAD_STEPS)
            model = await on_new_thread(partial(self._open, files, wanted.load_options, job))
            if job.abandoned:
                return await on_new_thread(model.close)
            self._entries.append(_Entry(model, wanted.name, {wanted.source}))
            self._collect()
            info = model.describe(wanted.name)
            log.info("Loaded %s on %s, context %d", wanted.name, info.device, info.context_size)

    def _open(self, files: ModelFiles, options: ChatOptions, job: Job[None]) -> Model:
        def keep_going(done: float) -> bool:
            try:
                job.report("load", int(done * (_LOAD_STEPS - 1)), _LOAD_STEPS)
            except AbortedError:
                return False
            return True

        return Model(files, options, self._threads, keep_going)

    def _collect(self) -> None:
        for entry in list(self._entries):
            heir = self._heir(entry)
            if entry.users == 0 and (heir or (entry.unwanted and not entry.owners)):
                if heir:
                    heir.owners |= entry.owners
                    heir.sources |= entry.sources
                self._entries.remove(entry)
                self._decode_loop.retire(entry.model)
                log.info("Unloaded %s", entry.name)

    def _heir(self, entry: _Entry) -> _Entry | None:
        """A later load of the same path that makes this one needless."""
        old = entry.model
        for later in self._entries[self._entries.index(entry) + 1 :]:
            new = later.model
            if new.files.paths == old.files.paths and (
                new.files.digest != old.files.digest or new.satisfies(old.options)
            ):
                return later
        return None
