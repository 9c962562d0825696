"""The model pool: it shares loaded models between requests, and loads and evicts them.

An owner is a client that has used a model. A user is a request that is running on it now.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import msgspec

from stoker_engine.backend.fitting import HOST
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.model import LOAD_OPTIONS, LoadedModel
from stoker_engine.pool.budget import MemoryBudget, MemoryEstimate
from stoker_engine.pool.entry import ModelSpec, PoolEntry
from stoker_engine.pool.eviction import PendingEviction
from stoker_engine.runtime.jobs import (
    REPORT_INTERVAL,
    ProgressCallback,
    SharedJob,
    SharedJobs,
    run_on_new_thread,
)
from stoker_engine.runtime.logs import log
from stoker_engine.store.files import ModelFiles, open_gguf
from stoker_engine.store.store import Store
from stoker_protocol.errors import (
    AbortedError,
    AccessDeniedError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
)
from stoker_protocol.options import LoraAdapter, with_defaults
from stoker_protocol.results import LoadPlan, ModelInfo
from stoker_protocol.settings import WorkerSettings

_LOAD_STEPS = 100


class ModelPool:
    """The loaded models, kept within a memory budget by least-recently-used eviction."""

    def __init__(self, store: Store, decode_loop: DecodeLoop, settings: WorkerSettings) -> None:
        self.store = store
        self.budget = MemoryBudget(settings.pool)
        self._decode_loop = decode_loop
        self._settings = settings
        self._entries: list[PoolEntry] = []
        self._fetches: SharedJobs[ModelFiles] = SharedJobs()
        self._loads: SharedJobs[None] = SharedJobs()
        self._freeing: set[asyncio.Event] = set()
        """One event for each evicted model whose memory has not been freed yet."""
        self._changed = asyncio.Event()
        # Loads run one at a time, because each sizes its KV cache to the memory that is left.
        self._load_lock = anyio.Lock()

    def describe(self) -> list[ModelInfo]:
        return [entry.describe() for entry in self._entries]

    def describe_file(
        self, path: Path, adapters: tuple[LoraAdapter, ...] | None = None
    ) -> ModelInfo | None:
        """Describe the newest loaded copy of the model in this file. `path` must be resolved."""
        copies = (each for each in reversed(self._entries) if each.files.paths[0] == path)
        return next((each.describe() for each in copies if each.has_adapters(adapters)), None)

    def aliases_of(self, source: str) -> frozenset[str]:
        """The canonical names of the loaded model with this name. Any thread may call this."""
        matches = (each.files.aliases for each in list(self._entries) if each.has_name(source))
        return next(matches, frozenset())

    def relabel(self, retired: set[str], offered: list[ModelSpec]) -> None:
        """Rename the loaded models after a catalogue change that removed the ids in `retired`."""
        for entry in self._entries:
            matching = [each for each in offered if self._find(entry.files, each) is entry]
            matching = [
                each
                for each in matching
                if each.source in entry.sources and entry.has_adapters(each.adapters)
            ]
            if matching and entry.name not in (each.name for each in matching):
                entry.spec = matching[0]
            elif not matching and entry.name in retired and not entry.spec.remote:
                entry.spec = replace(entry.spec, name=entry.files.id)

    def can_fit(self, estimate: MemoryEstimate) -> bool:
        """Whether a model would fit if every model that is not pinned were evicted."""
        try:
            self.budget.plan("", estimate, self._entries)
        except ModelLoadError:
            return False
        return True

    async def plan_load(self, spec: ModelSpec, path: Path) -> LoadPlan:
        """Plan the load of a stored model, as if only the pinned models were loaded."""
        budget = self.budget.available_bytes(spec.name, MemoryEstimate(0, 0), self._entries)
        reclaimable: Counter[str] = Counter()
        for entry in (each for each in self._entries if not each.pinned):
            for use in entry.model.plan.devices:
                # The host already counts memory-mapped weights as available.
                is_host = use.device == HOST
                reclaimable[use.device] += use.context_bytes if is_host else use.total_bytes

        def plan() -> LoadPlan:
            files = replace(open_gguf(path), adapters=self.store.stored_adapters(spec.adapters))
            return spec.loader(files).fit(budget, reclaimable).plan

        return await run_on_new_thread(plan)

    async def fetch(
        self, spec: ModelSpec, report: ProgressCallback, *, refresh: bool
    ) -> ModelFiles:
        """Find, download or import a model's files.

        The files of a loaded model are reused without a lookup. `refresh` forces the lookup, and so
        detects a file that has been replaced.
        """
        known = [
            entry
            for entry in self._entries
            if spec.source in entry.sources and entry.files.requested_adapters == spec.adapters
        ]
        if known and not refresh and not spec.integrity:
            files = known[-1].files
            # Loading a second copy would read the current files, so that needs a new lookup.
            if self._find(files, spec) and not files.were_edited_in_place():
                return files

        async def work(job: SharedJob[ModelFiles]) -> ModelFiles:
            return await run_on_new_thread(partial(self._look_up, spec, job.report))

        key = (spec.source, spec.integrity, spec.adapters)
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
        """Hold a model that satisfies the spec for one request, and load one if there is none.

        With `reloading`, the end of a load is reported even if the model was already loaded.
        `preempt` is called repeatedly while another load waits for this model's memory.
        """
        entry, was_loaded = await self._find_or_load(spec, files, owner, report)
        _check_compatible(entry.model, spec)
        if announce := reloading or was_loaded:
            entry.unload_forced = False
            report("load", _LOAD_STEPS, _LOAD_STEPS)
            for warning in entry.model.describe(spec.name, spec.options).warnings:
                log.warning("%s: %s", spec.name, warning)
        self._assign_source(entry, spec.source, files, take_owners=announce)
        # Only a reload can remove a pin or a time to live.
        previous = None if reloading else entry.owners.get(owner)
        entry.owners[owner] = with_defaults(spec.load_options, previous)
        entry.preempt_callbacks.add(preempt)
        entry.unload_requested, entry.last_user = False, owner
        entry.users += 1
        self._notify_change()
        try:
            yield entry.model
        finally:
            entry.users -= 1
            entry.preempt_callbacks.discard(preempt)
            entry.used_at = time.monotonic()
            self._evict_unneeded()

    def unload(
        self, owner: object, source: str | None, adapters: tuple[LoraAdapter, ...] | None = None
    ) -> None:
        """Release an owner's hold on one model, or on all of its models if `source` is None.

        The model is evicted once no request uses it and no other client holds it. If `adapters`
        is given, copies with other adapters are left alone.
        """
        for entry in self._entries:
            named = owner in entry.owners if source is None else entry.has_name(source)
            if named and entry.has_adapters(adapters):
                entry.unload_requested = True
                entry.owners.pop(owner, None)
        self._evict_unneeded()

    def unpin(self, owner: object) -> None:
        for entry in self._entries:
            if options := entry.owners.get(owner):
                entry.owners[owner] = msgspec.structs.replace(options, pinned=None)
        self._notify_change()

    async def evict_file(self, path: Path) -> None:
        """Evict every copy that has this model or adapter. Fails if one is in use or pinned."""
        copies = [each for each in self._entries if path in each.model.files.all_paths]
        if needed := next((each for each in copies if each.users or each.pinned), None):
            raise InvalidRequestError(f"{needed.name} is {'in use' if needed.users else 'pinned'}")
        await self._evict_and_wait(copies)

    async def force_unload(
        self, name: str, source: str, adapters: tuple[LoraAdapter, ...] | None = None
    ) -> int:
        """Evict a model despite its owners, as soon as no request uses it.

        Returns the number of requests that are still using it.
        """
        named = {
            entry.files
            for entry in self._entries
            if entry.name == name or (entry.has_name(source) and entry.has_adapters(adapters))
        }
        copies = [entry for entry in self._entries if entry.files in named]
        if not copies:
            raise ModelNotFoundError(f"{name} is not loaded")
        for entry in copies:
            entry.unload_forced = True
        await self._evict_and_wait([entry for entry in copies if not entry.users])
        return sum(entry.users for entry in copies)

    def release_owner(self, owner: object) -> None:
        """Forget a client that has left. Its models stay loaded unless someone unloaded them."""
        for entry in self._entries:
            entry.owners.pop(owner, None)
        self._evict_unneeded()

    def evict_expired(self) -> None:
        """Evict the models that have been idle for longer than their time to live."""
        for entry in [each for each in self._entries if not each.users and not each.pinned]:
            # An unused model is kept for a second, so that the requests waiting for it can start.
            minimum = 0 if entry.last_user else 1
            lifetime = max(entry.time_to_live(self._settings.pool.ttl_seconds), minimum)
            if time.monotonic() - entry.used_at > lifetime:
                self._evict(entry)

    def _look_up(self, spec: ModelSpec, report: ProgressCallback) -> ModelFiles:
        return self.store.fetch(spec.source, report, spec.integrity, spec.adapters)

    def _find(self, files: ModelFiles, spec: ModelSpec) -> PoolEntry | None:
        for entry in reversed(self._entries):
            model = entry.model
            same_task = model.only_embeds or (model.type == "embedding") == spec.embeds
            if model.files == files and same_task and model.satisfies(spec.load_options):
                return entry
        return None

    async def _find_or_load(
        self, spec: ModelSpec, files: ModelFiles, owner: object, report: ProgressCallback
    ) -> tuple[PoolEntry, bool]:
        """Return an entry that admits this request, and whether the request waited for a load."""
        key = (files, spec.type, repr([getattr(spec.load_options, name) for name in LOAD_OPTIONS]))
        was_loaded, admitted_to = False, None
        while True:
            if (entry := self._find(files, spec)) is None:
                await self._loads.share(key, partial(self._load, spec, files, owner), report)
                was_loaded = True
            elif entry.drained_by and entry is not admitted_to:
                await _wait_with_keep_alive(entry.admission, partial(report, "queue", 0, 1))
                admitted_to = entry
            else:
                return entry, was_loaded

    def _assign_source(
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

    async def _load(
        self, spec: ModelSpec, files: ModelFiles, owner: object, job: SharedJob[None]
    ) -> None:
        """Make room for a model, and load it.

        The wait for room is outside the load lock, so that it does not delay a model that fits.
        """

        def while_waiting() -> None:
            job.report("queue", 0, 1)
            eviction.preempt_users()

        estimate: MemoryEstimate | None = None
        with closing(PendingEviction(owner)) as eviction:
            while True:
                if self._load_lock.locked():
                    job.report("queue", 0, 1)
                async with self._load_lock:
                    if self._find(files, spec):
                        return
                    if not estimate and (self._entries or not self.budget.clearly_fits(files)):
                        estimate = MemoryEstimate(
                            *await run_on_new_thread(spec.loader(files).memory_range)
                        )
                    needed = estimate or MemoryEstimate(0, 0)
                    victims, max_bytes = self.budget.plan(spec.name, needed, self._entries)
                    if eviction.update(victims):
                        job.report("load", 0, _LOAD_STEPS)
                        await self._evict_and_wait(victims)
                        return await self._load_entry(spec, files, max_bytes, job)
                with anyio.move_on_after(eviction.next_deadline - time.monotonic()):
                    await _wait_with_keep_alive(self._changed, while_waiting)

    async def _load_entry(
        self, spec: ModelSpec, files: ModelFiles, max_bytes: int, job: SharedJob[None]
    ) -> None:
        started_at = time.monotonic()
        model = await run_on_new_thread(partial(self._create_model, spec, files, max_bytes, job))
        if job.abandoned:  # Every request that waited for this load was cancelled.
            return await run_on_new_thread(model.close)
        self._entries.append(
            PoolEntry(model, spec, files, time.monotonic() - started_at, {spec.source})
        )
        self._decode_loop.counters.loads += 1
        self._evict_unneeded()
        info = model.describe(spec.name)
        log.info("Loaded %s on %s, context %d", spec.name, info.device, info.context_size)

    def _create_model(
        self, spec: ModelSpec, files: ModelFiles, max_bytes: int, job: SharedJob[None]
    ) -> LoadedModel:
        """Load the weights and create the context. This runs on a job thread."""

        def on_progress(done: float) -> bool:
            try:
                job.report("load", int(done * (_LOAD_STEPS - 1)), _LOAD_STEPS)
            except AbortedError:
                return False
            return True

        model = spec.loader(files).load(max_bytes, self._settings.threads, on_progress)
        with ExitStack() as on_failure:
            on_failure.callback(model.close)
            if not files.are_unchanged() and self._look_up(spec, job.report) != files:
                raise ModelLoadError(f"{spec.name} changed while it was being loaded. Try again.")
            on_failure.pop_all()
        return model

    async def _evict_and_wait(self, entries: list[PoolEntry]) -> None:
        """Evict these models, and wait until the memory of every evicted model is free."""
        for entry in entries:
            self._evict(entry)
        for freed in list(self._freeing):
            await freed.wait()

    def _evict(self, entry: PoolEntry) -> None:
        def on_freed() -> None:
            self._freeing.remove(freed)
            freed.set()

        self._entries.remove(entry)
        entry.admit_waiting()
        self._notify_change()
        self._freeing.add(freed := asyncio.Event())
        self._decode_loop.unload_model(entry.model, on_freed)
        log.info("Unloaded %s", entry.name)

    def _evict_unneeded(self) -> None:
        """Evict the idle models that have been unloaded, or replaced by a later load."""
        for entry in list(self._entries):
            replacement = self._replacement_for(entry)
            unloaded = entry.unload_forced or (entry.unload_requested and not entry.owners)
            if entry.users == 0 and (replacement or unloaded):
                if replacement:
                    replacement.owners = entry.owners | replacement.owners
                    replacement.sources |= entry.sources
                self._evict(entry)
        self._notify_change()

    def _notify_change(self) -> None:
        """Wake the loads that wait for room, so that they choose their victims again."""
        self._changed.set()
        self._changed = asyncio.Event()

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


def _check_compatible(model: LoadedModel, spec: ModelSpec) -> None:
    if not model.satisfies(spec.options):
        raise AccessDeniedError(
            f"Only the operator may change how {spec.name} is loaded. Its context is"
            f" {model.context_size} tokens."
        )
    if spec.type not in (None, model.type) and (spec.type, model.type) != ("LLM", "VLM"):
        raise ModelLoadError(f"{spec.name} has the `model_type` {model.type}, not {spec.type}")


async def _wait_with_keep_alive(event: asyncio.Event, keep_alive: Callable[[], object]) -> None:
    """Wait for an event. `keep_alive` runs at intervals, so that no client's timeout expires."""
    while not event.is_set():
        keep_alive()
        with anyio.move_on_after(REPORT_INTERVAL):
            await event.wait()
