"""The model pool: it shares loaded models between requests, and loads and evicts them.

An owner is a client that has used a model. A user is a request that is running on it now.
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from stoker_engine.backend.fitting import HOST
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.model import LoadedModel
from stoker_engine.pool.budget import MemoryBudget, MemoryEstimate
from stoker_engine.pool.entry import ModelSpec, PoolEntry
from stoker_engine.pool.load_queue import LOAD_STEPS, LoadQueue, wait_with_keep_alive
from stoker_engine.pool.registry import ModelRegistry
from stoker_engine.runtime.jobs import (
    ProgressCallback,
    SharedJob,
    SharedJobs,
    run_on_new_thread,
)
from stoker_engine.runtime.logs import log
from stoker_engine.store.files import ModelFiles
from stoker_engine.store.store import Store
from stoker_protocol.errors import (
    AccessDeniedError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
)
from stoker_protocol.options import LoraAdapter, with_defaults
from stoker_protocol.results import LoadPlan, ModelInfo
from stoker_protocol.settings import WorkerSettings


class ModelPool:
    """The loaded models, kept within a memory budget by least-recently-used eviction."""

    def __init__(self, store: Store, decode_loop: DecodeLoop, settings: WorkerSettings) -> None:
        self.store = store
        self.budget = MemoryBudget(settings.pool)
        self._settings = settings
        self._registry = ModelRegistry(decode_loop)
        self._load_queue = LoadQueue(self._registry, self.budget, store, settings.threads)
        self._fetches: SharedJobs[ModelFiles] = SharedJobs()

    @property
    def entries(self) -> list[PoolEntry]:
        return [*self._registry]

    def describe(self) -> list[ModelInfo]:
        return [entry.describe() for entry in self._registry]

    def describe_file(
        self, path: Path, adapters: tuple[LoraAdapter, ...] | None = None
    ) -> ModelInfo | None:
        """Describe the newest loaded copy of the model in this file. `path` must be resolved."""
        copies = (each for each in reversed([*self._registry]) if each.files.paths[0] == path)
        return next((each.describe() for each in copies if each.has_adapters(adapters)), None)

    def aliases_of(self, source: str) -> frozenset[str]:
        """The canonical names of the loaded model with this name. Any thread may call this."""
        matches = (each.files.aliases for each in self._registry if each.has_name(source))
        return next(matches, frozenset())

    def relabel(self, retired: set[str], offered: list[ModelSpec]) -> None:
        """Rename the loaded models after a catalogue change that removed the ids in `retired`."""
        for entry in self._registry:
            matching = [each for each in offered if self._registry.find(entry.files, each) is entry]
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
            self.budget.plan("", estimate, [*self._registry])
        except ModelLoadError:
            return False
        return True

    async def plan_load(self, spec: ModelSpec, path: Path, projector: Path | None) -> LoadPlan:
        """Plan the load of a model or its preview, as if only the pinned models were loaded."""
        budget = self.budget.available_bytes(spec.name, MemoryEstimate(0, 0), [*self._registry])
        reclaimable: Counter[str] = Counter()
        for entry in (each for each in self._registry if not each.pinned):
            for use in entry.model.plan.devices:
                # The host already counts memory-mapped weights as available.
                is_host = use.device == HOST
                reclaimable[use.device] += use.context_bytes if is_host else use.total_bytes

        def plan() -> LoadPlan:
            files = spec.stored_files(self.store, path, projector)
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
            for entry in self._registry
            if spec.source in entry.sources
            and entry.files.requested_adapters == spec.adapters
            and spec.draft_model in (None, entry.model.options.draft_model)
        ]
        if known and not refresh and not spec.integrity:
            files = known[-1].files
            # Loading a second copy would read the current files, so that needs a new lookup.
            if self._registry.find(files, spec) and not files.were_edited_in_place():
                return files

        async def work(job: SharedJob[ModelFiles]) -> ModelFiles:
            return await run_on_new_thread(partial(spec.fetch, self.store, job.report))

        key = (spec.source, spec.integrity, spec.adapters, spec.draft_model)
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
            report("load", LOAD_STEPS, LOAD_STEPS)
            for warning in entry.model.describe(spec.name, spec.options).warnings:
                log.warning("%s: %s", spec.name, warning)
        self._registry.assign_source(entry, spec.source, files, take_owners=announce)
        # Only a reload can remove a pin or a time to live.
        previous = None if reloading else entry.owners.get(owner)
        entry.owners[owner] = with_defaults(spec.load_options, previous)
        entry.preempt_callbacks.add(preempt)
        entry.unload_requested, entry.last_user = False, owner
        entry.users += 1
        self._registry.notify_change()
        try:
            yield entry.model
        finally:
            entry.users -= 1
            entry.preempt_callbacks.discard(preempt)
            entry.used_at = time.monotonic()
            self._registry.evict_unneeded()

    def unload(
        self, owner: object, source: str | None, adapters: tuple[LoraAdapter, ...] | None = None
    ) -> None:
        """Release an owner's hold on one model, or on all of its models if `source` is None.

        The model is evicted once no request uses it and no other client holds it. If `adapters`
        is given, copies with other adapters are left alone.
        """
        for entry in self._registry.with_owners:
            named = owner in entry.owners if source is None else entry.has_name(source)
            if named and entry.has_adapters(adapters):
                entry.unload_requested = True
                entry.owners.pop(owner, None)
        self._registry.evict_unneeded()

    def unpin(self, owner: object) -> None:
        for entry in self._registry.with_owners:
            if options := entry.owners.get(owner):
                entry.owners[owner] = msgspec.structs.replace(options, pinned=None)
        self._registry.notify_change()

    async def evict_file(self, path: Path) -> None:
        """Evict every copy that has this file, in any role. Fails if one is in use or pinned."""
        copies = [each for each in self._registry if path in each.model.files.paths_with_draft]
        if needed := next((each for each in copies if each.users or each.pinned), None):
            raise InvalidRequestError(f"{needed.name} is {'in use' if needed.users else 'pinned'}")
        await self._registry.evict_and_wait(copies)

    async def force_unload(
        self, name: str, source: str, adapters: tuple[LoraAdapter, ...] | None = None
    ) -> int:
        """Evict a model despite its owners, as soon as no request uses it.

        Returns the number of requests that are still using it.
        """
        named = {
            entry.files
            for entry in self._registry
            if entry.name == name or (entry.has_name(source) and entry.has_adapters(adapters))
        }
        copies = [entry for entry in self._registry if entry.files in named]
        if not copies:
            raise ModelNotFoundError(f"{name} is not loaded")
        for entry in copies:
            entry.unload_forced = True
        await self._registry.evict_and_wait([entry for entry in copies if not entry.users])
        return sum(entry.users for entry in copies)

    def release_owner(self, owner: object) -> None:
        """Forget a client that has left. Its models stay loaded unless someone unloaded them."""
        for entry in self._registry.with_owners:
            entry.owners.pop(owner, None)
        self._registry.evict_unneeded()

    def evict_expired(self) -> None:
        """Evict the models that have been idle for longer than their time to live."""
        for entry in [each for each in self._registry if not each.users and not each.pinned]:
            # An unused model is kept for a second, so that the requests waiting for it can start.
            minimum = 0 if entry.last_user else 1
            lifetime = max(entry.time_to_live(self._settings.pool.ttl_seconds), minimum)
            if time.monotonic() - entry.used_at > lifetime:
                self._registry.evict(entry)

    async def _find_or_load(
        self, spec: ModelSpec, files: ModelFiles, owner: object, report: ProgressCallback
    ) -> tuple[PoolEntry, bool]:
        """Return an entry that admits this request, and whether the request waited for a load."""
        was_loaded, admitted_to = False, None
        while True:
            if (entry := self._registry.find(files, spec)) is None:
                await self._load_queue.load(spec, files, owner, report)
                was_loaded = True
            elif entry.drained_by and entry is not admitted_to:
                await wait_with_keep_alive(entry.admission, partial(report, "queue", 0, 1))
                admitted_to = entry
            else:
                return entry, was_loaded


def _check_compatible(model: LoadedModel, spec: ModelSpec) -> None:
    if not model.satisfies(spec.options):
        raise AccessDeniedError(
            f"Only the operator may change how {spec.name} is loaded. Its context is"
            f" {model.context_size} tokens."
        )
    spec.check_type(model.type)
