"""The loaded models, and who holds each."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import msgspec

from stoker_engine.backend.weights import Weights
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.embedding import EmbeddingModel
from stoker_engine.models.model import LOAD_OPTIONS, GenerativeModel, LoadedModel
from stoker_engine.pool.budget import MemoryBudget, MemoryEstimate
from stoker_engine.pool.entry import ModelSpec, PoolEntry
from stoker_engine.pool.eviction import Claim
from stoker_engine.runtime.jobs import ProgressCallback, SharedJob, SharedJobs, run_on_new_thread
from stoker_engine.runtime.logs import log
from stoker_engine.store.files import ModelFiles
from stoker_engine.store.store import Store
from stoker_protocol.errors import (
    AbortedError,
    AccessDeniedError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
)
from stoker_protocol.options import with_defaults
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import WorkerSettings

_LOAD_STEPS = 100
_LOOK_EVERY = 0.05


class ModelPool:
    def __init__(self, store: Store, decode_loop: DecodeLoop, settings: WorkerSettings) -> None:
        self.store = store
        self.budget = MemoryBudget(settings.pool)
        self._decode_loop = decode_loop
        self._settings = settings
        self._entries: list[PoolEntry] = []
        self._fetches: SharedJobs[ModelFiles] = SharedJobs()
        self._loads: SharedJobs[None] = SharedJobs()
        self._freeing: set[asyncio.Event] = set()
        # Each load sizes its context to the memory that the last one left.
        self._loading = anyio.Lock()

    def describe(self) -> list[ModelInfo]:
        return [entry.describe() for entry in self._entries]

    def describe_file(self, path: Path) -> ModelInfo | None:
        """The newest loaded copy of the model in this file, whose path has no links."""
        copies = (each for each in reversed(self._entries) if each.files.paths[0] == path)
        return next((each.describe() for each in copies), None)

    def aliases_of(self, source: str) -> frozenset[str]:
        """The canonical names of the loaded model that was asked for so. Any thread may ask."""
        found = (each.files.aliases for each in list(self._entries) if each.is_called(source))
        return next(found, frozenset())

    def relabel(self, retired: set[str], offered: list[ModelSpec]) -> None:
        """List each model under the operator's present id for it, and none under a retired id."""
        for entry in self._entries:
            own = [each for each in offered if self._find(entry.files, each) is entry]
            own = [each for each in own if each.source in entry.sources]
            if own and entry.name not in (each.name for each in own):
                entry.spec = own[0]
            elif not own and entry.name in retired and not entry.spec.remote:
                entry.spec = replace(entry.spec, name=entry.files.id)

    def can_fit(self, need: MemoryEstimate) -> bool:
        """Whether a model would fit, once those that are not pinned had left."""
        try:
            self.budget.plan("", need, self._entries)
        except ModelLoadError:
            return False
        return True

    async def fetch(
        self, spec: ModelSpec, report: ProgressCallback, *, refresh: bool
    ) -> ModelFiles:
        """Find, download or import the files. `refresh` notices that a loaded file changed."""
        known = [entry for entry in self._entries if spec.source in entry.sources]
        if known and not refresh and not spec.integrity:
            files = known[-1].files
            # Another copy would be read from the files as they are now.
            if self._find(files, spec) and not files.were_edited_in_place():
                return files

        async def work(job: SharedJob[ModelFiles]) -> ModelFiles:
            fetch = partial(self.store.fetch, spec.source, job.report, spec.integrity)
            return await run_on_new_thread(fetch)

        key = (spec.source, spec.integrity)
        quota = None if self._fetches.find(key) else spec.threads
        async with quota.slot() if quota else nullcontext():
            return await self._fetches.share(key, work, report)

    @asynccontextmanager
    async def use(
        self,
        spec: ModelSpec,
        files: ModelFiles,
        owner: object,
        report: ProgressCallback,
        *,
        reloading: bool = False,
        preempt: Callable[[], object] = lambda: None,
    ) -> AsyncIterator[LoadedModel]:
        """Hold a model that satisfies the options, loading one if there is none.

        When `reloading`, one that is there already is reported as if it had been loaded.
        """
        options, announce = spec.load_options, reloading
        key = (files, spec.type, repr([getattr(options, name) for name in LOAD_OPTIONS]))
        while (entry := self._find(files, spec)) is None or entry.closed_by:
            if entry:
                report("queue", 0, 1)
                await anyio.sleep(_LOOK_EVERY / 2)
            else:
                await self._loads.share(key, partial(self._load, spec, files, owner), report)
                announce = True
        _check(entry.model, spec)
        if announce:
            entry.dismissed = False
            report("load", _LOAD_STEPS, _LOAD_STEPS)
            for warning in entry.model.describe(spec.name, spec.options).warnings:
                log.warning("%s: %s", spec.name, warning)
        for other in self._entries:
            if other.files != files and spec.source in other.sources:
                other.sources.remove(spec.source)
                if announce and not other.sources:  # As when a link points to a new model.
                    entry.owners = other.owners | entry.owners
                    other.owners, other.unwanted = {}, True
        entry.note_source(spec.source, files)
        # Only a reload takes back a pin or a time to live.
        entry.owners[owner] = with_defaults(options, None if reloading else entry.owners.get(owner))
        entry.yielders.add(preempt)
        entry.unwanted, entry.last_user = False, owner
        entry.users += 1
        try:
            yield entry.model
        finally:
            entry.users -= 1
            entry.yielders.discard(preempt)
            entry.used_at = time.monotonic()
            self._collect()

    def unload(self, owner: object, source: str | None) -> None:
        """The model goes once no request uses it and no other client holds it."""
        for entry in self._entries:
            if owner in entry.owners if source is None else entry.is_called(source):
                entry.unwanted = True
                entry.owners.pop(owner, None)
        self._collect()

    def unpin(self, owner: object) -> None:
        for entry in self._entries:
            if options := entry.owners.get(owner):
                entry.owners[owner] = msgspec.structs.replace(options, pinned=None)

    async def evict_file(self, path: Path) -> None:
        """Free every copy of the model in this file, whoever holds it, unless one is needed."""
        copies = [each for each in self._entries if each.model.files.paths[0] == path]
        if needed := next((each for each in copies if each.users or each.pinned), None):
            raise InvalidRequestError(f"{needed.name} is {'in use' if needed.users else 'pinned'}")
        await self._remove(copies)

    async def force_unload(self, name: str, source: str) -> int:
        """Free a model whoever holds it, once no request uses it. Returns how many still do."""
        named = {
            each.files for each in self._entries if each.name == name or each.is_called(source)
        }
        copies = [each for each in self._entries if each.files in named]
        if not copies:
            raise ModelNotFoundError(f"{name} is not loaded")
        for each in copies:
            each.dismissed = True
        await self._remove([each for each in copies if not each.users])
        return sum(each.users for each in copies)

    def release_owner(self, owner: object) -> None:
        """A client has gone. Its models stay warm for the next, unless someone unloaded them."""
        for entry in self._entries:
            entry.owners.pop(owner, None)
        self._collect()

    def evict_expired(self) -> None:
        for entry in [each for each in self._entries if not each.users and not each.pinned]:
            # Those who waited for a load have not begun to use it in its first moments.
            least = 0 if entry.last_user else 1
            lifetime = max(entry.time_to_live(self._settings.pool.ttl_seconds), least)
            if time.monotonic() - entry.used_at > lifetime:
                self._retire(entry)

    def _find(self, files: ModelFiles, spec: ModelSpec) -> PoolEntry | None:
        for entry in reversed(self._entries):
            model = entry.model
            in_role = model.only_embeds or (model.type == "embedding") == spec.embeds
            if model.files == files and in_role and model.satisfies(spec.load_options):
                return entry
        return None

    async def _load(
        self, spec: ModelSpec, files: ModelFiles, owner: object, job: SharedJob[None]
    ) -> None:
        """The wait for room is outside the lock, so that it holds up no model that fits."""
        need: MemoryEstimate | None = None
        with closing(Claim(owner)) as claim:
            while True:
                if self._loading.locked():
                    job.report("queue", 0, 1)
                async with self._loading:
                    if self._find(files, spec):
                        return
                    if self._entries or not self.budget.is_ample_for(files):
                        need = need or await run_on_new_thread(
                            partial(MemoryEstimate.for_model, files, spec.load_options)
                        )
                    victims, room = self.budget.plan(
                        spec.name, need or MemoryEstimate(0, 0), self._entries
                    )
                    if claim.press(victims):
                        job.report("load", 0, _LOAD_STEPS)
                        await self._remove(victims)
                        return await self._add(spec, files, room, job)
                job.report("queue", 0, 1)
                await anyio.sleep(_LOOK_EVERY)

    async def _add(
        self, spec: ModelSpec, files: ModelFiles, room: int, job: SharedJob[None]
    ) -> None:
        began = time.monotonic()
        model = await run_on_new_thread(partial(self._open, spec, files, room, job))
        if job.abandoned:
            return await run_on_new_thread(model.close)
        self._entries.append(PoolEntry(model, spec, files, time.monotonic() - began, {spec.source}))
        self._decode_loop.counters.loads += 1
        self._collect()
        info = model.describe(spec.name)
        log.info("Loaded %s on %s, context %d", spec.name, info.device, info.context_size)

    def _open(
        self, spec: ModelSpec, files: ModelFiles, room: int, job: SharedJob[None]
    ) -> LoadedModel:
        def keep_going(done: float) -> bool:
            try:
                job.report("load", int(done * (_LOAD_STEPS - 1)), _LOAD_STEPS)
            except AbortedError:
                return False
            return True

        threads = self._settings.threads
        with ExitStack() as on_failure:
            weights = on_failure.enter_context(
                closing(Weights(files.paths, spec.load_options, keep_going))
            )
            fetch_again = partial(self.store.fetch, spec.source, job.report, spec.integrity)
            if not files.are_unchanged() and fetch_again() != files:
                raise ModelLoadError(f"{spec.name} changed while it was being loaded. Try again.")
            embeds = weights.embeds or spec.embeds
            model = (
                EmbeddingModel(files, weights, threads)
                if embeds
                else GenerativeModel(files, weights, threads, room)
            )
            on_failure.pop_all()
        return model

    async def _remove(self, entries: list[PoolEntry]) -> None:
        """Return once their memory is free, and that of any that left before."""
        for entry in entries:
            self._retire(entry)
        for freed in list(self._freeing):
            await freed.wait()

    def _retire(self, entry: PoolEntry) -> None:
        def on_freed() -> None:
            self._freeing.remove(freed)
            freed.set()

        self._entries.remove(entry)
        self._freeing.add(freed := asyncio.Event())
        self._decode_loop.retire(entry.model, on_freed)
        log.info("Unloaded %s", entry.name)

    def _collect(self) -> None:
        for entry in list(self._entries):
            heir = self._heir(entry)
            preempt = entry.dismissed or (entry.unwanted and not entry.owners)
            if entry.users == 0 and (heir or preempt):
                if heir:
                    heir.owners = entry.owners | heir.owners
                    heir.sources |= entry.sources
                self._retire(entry)

    def _heir(self, entry: PoolEntry) -> PoolEntry | None:
        """A later load of the same path that makes this one needless."""
        old = entry.model
        for later in self._entries[self._entries.index(entry) + 1 :]:
            new = later.model
            serves = new.satisfies(old.options) and new.type == old.type
            if new.files.paths == old.files.paths and (new.files != old.files or serves):
                return later
        return None


def _check(model: LoadedModel, spec: ModelSpec) -> None:
    if not model.satisfies(spec.options):
        raise AccessDeniedError(
            f"Only the operator may change how {spec.name} is loaded. Its context is"
            f" {model.context_size} tokens."
        )
    if spec.type not in (None, model.type) and (spec.type, model.type) != ("LLM", "VLM"):
        raise ModelLoadError(f"{spec.name} has the `model_type` {model.type}, not {spec.type}")
