"""Loads models into the pool, one at a time, once there is room for them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import anyio

from stoker_engine.models.model import LOAD_OPTIONS, LoadedModel
from stoker_engine.pool.budget import MemoryBudget, MemoryEstimate
from stoker_engine.pool.entry import FailedReplacement, ModelSpec, PoolEntry
from stoker_engine.pool.eviction import PendingEviction
from stoker_engine.pool.registry import ModelRegistry
from stoker_engine.runtime.jobs import (
    REPORT_INTERVAL,
    ProgressCallback,
    SharedJob,
    SharedJobs,
    run_on_new_thread,
)
from stoker_engine.runtime.logs import log
from stoker_engine.store.files import ModelFiles
from stoker_engine.store.store import Store
from stoker_protocol.errors import AbortedError, ModelLoadError, StokerError
from stoker_protocol.results import Stage

LOAD_STEPS = 100
"""The total against which a load reports its progress."""


class LoadQueue:
    """The loads that are running, or are waiting for other models to be evicted."""

    def __init__(
        self, registry: ModelRegistry, budget: MemoryBudget, store: Store, threads: int | None
    ) -> None:
        self._registry, self._budget, self._store, self._threads = registry, budget, store, threads
        self._loads: SharedJobs[None] = SharedJobs()
        # Loads run one at a time, because each sizes its KV cache to the memory that is left.
        self._lock = anyio.Lock()

    async def load(
        self, spec: ModelSpec, files: ModelFiles, owner: object, report: ProgressCallback
    ) -> None:
        """Load a model, or wait for a load of the same files and options that has begun."""
        key = (files, spec.type, repr([getattr(spec.load_options, name) for name in LOAD_OPTIONS]))
        await self._loads.share(key, partial(self._load, spec, files, owner), report)

    async def _load(
        self, spec: ModelSpec, files: ModelFiles, owner: object, job: SharedJob[None]
    ) -> None:
        """Make room for a model, and load it.

        The wait for room is outside the lock, so that it does not delay a model that fits.
        """

        def while_waiting() -> None:
            job.report("queue", 0, 1)
            eviction.preempt_users()

        estimate: MemoryEstimate | None = None
        reclaims = False
        with closing(PendingEviction(owner)) as eviction:
            while True:
                if self._lock.locked():
                    job.report("queue", 0, 1)
                async with self._lock:
                    if self._registry.find(files, spec):
                        return
                    is_alone = not [*self._registry]
                    if not estimate and not (is_alone and self._budget.clearly_fits(files)):
                        estimate = MemoryEstimate(
                            *await run_on_new_thread(spec.loader(files).memory_range)
                        )
                        reclaims = await self._must_reclaim(spec, files, estimate)
                    reclaimed = self._registry.find_outgrown(files, spec) if reclaims else None
                    victims, max_bytes = self._plan(spec, estimate, reclaimed)
                    if eviction.update(victims):
                        job.report("load", 0, LOAD_STEPS)
                        load = partial(self._replace, reclaimed) if reclaimed else self._add
                        return await load(spec, files, victims, max_bytes, job)
                with anyio.move_on_after(eviction.next_deadline - time.monotonic()):
                    await wait_with_keep_alive(self._registry.changed, while_waiting)

    def _plan(
        self, spec: ModelSpec, estimate: MemoryEstimate | None, reclaimed: PoolEntry | None
    ) -> tuple[list[PoolEntry], int]:
        """Return the models to evict, and the bytes that the new one may then use."""
        others = [entry for entry in self._registry if entry is not reclaimed]
        victims, max_bytes = self._budget.plan(spec.name, estimate or MemoryEstimate(0, 0), others)
        return [*victims, reclaimed] if reclaimed else victims, max_bytes

    async def _must_reclaim(
        self, spec: ModelSpec, files: ModelFiles, estimate: MemoryEstimate
    ) -> bool:
        """Whether the load needs the memory of a copy with a smaller context, pinned or not.

        If even that memory is not enough, this raises, and the copy goes on serving.
        """
        if (old := self._registry.find_outgrown(files, spec)) is None:
            return False
        await self._registry.evict_and_wait([])  # Memory that is being freed is not free yet.
        victims, max_bytes = self._plan(spec, estimate, old)
        loader, reclaimable = spec.loader(files), Counter[str]()
        for use in (use for entry in victims for use in entry.model.plan.devices):
            reclaimable[use.device] += use.total_bytes
        instead = await run_on_new_thread(partial(loader.fit, max_bytes, reclaimable))
        if self._budget.has_room(estimate.preferred, [*self._registry]):
            with suppress(ModelLoadError):
                beside = await run_on_new_thread(partial(loader.fit, max_bytes, {}))
                if beside.plan == instead.plan:
                    return False
        if (failure := old.failed_replacement) and failure.rules_out(spec):
            raise ModelLoadError(failure.message)
        return True

    async def _add(
        self,
        spec: ModelSpec,
        files: ModelFiles,
        victims: list[PoolEntry],
        max_bytes: int,
        job: SharedJob[None],
    ) -> None:
        await self._registry.evict_and_wait(victims)
        entry = await self._load_entry(spec, files, max_bytes, job.report)
        if job.abandoned:  # Every request that waited for this load was cancelled.
            return await run_on_new_thread(entry.model.close)
        if old := self._registry.find_outgrown(files, spec):
            entry.model.inherit_default_size(old.model)
        self._registry.add(entry)

    async def _replace(
        self,
        old: PoolEntry,
        spec: ModelSpec,
        files: ModelFiles,
        victims: list[PoolEntry],
        max_bytes: int,
        job: SharedJob[None],
    ) -> None:
        """Load a larger copy in place of `old`, which is loaded again if that fails."""

        def report(stage: Stage, completed: int, total: int) -> None:
            with suppress(AbortedError):  # The owners of `old` still need the model.
                job.report(stage, completed, total)

        with self._registry.replacing(old) as add_successor:
            await self._registry.evict_and_wait(victims)
            try:
                add_successor(await self._load_entry(spec, files, max_bytes, report))
            except StokerError as error:
                as_before = replace(old.spec, load_options=old.model.options)
                restored = await self._load_entry(as_before, old.files, max_bytes, report)
                size = spec.load_options.context_window_size or 0
                restored.failed_replacement = FailedReplacement(size, error.message)
                add_successor(restored)
                raise

    async def _load_entry(
        self, spec: ModelSpec, files: ModelFiles, max_bytes: int, report: ProgressCallback
    ) -> PoolEntry:
        started_at = time.monotonic()
        model = await run_on_new_thread(partial(self._create_model, spec, files, max_bytes, report))
        info = model.describe(spec.name)
        log.info("Loaded %s on %s, context %d", spec.name, info.device, info.context_size)
        return PoolEntry(model, spec, files, time.monotonic() - started_at, {spec.source})

    def _create_model(
        self, spec: ModelSpec, files: ModelFiles, max_bytes: int, report: ProgressCallback
    ) -> LoadedModel:
        """Load the weights and create the context. This runs on a job thread."""

        def on_progress(done: float) -> bool:
            try:
                report("load", int(done * (LOAD_STEPS - 1)), LOAD_STEPS)
            except AbortedError:
                return False
            return True

        model = spec.loader(files).load(max_bytes, self._threads, on_progress)
        with ExitStack() as on_failure:
            on_failure.callback(model.close)
            if not files.are_unchanged() and spec.fetch(self._store, report) != files:
                raise ModelLoadError(f"{spec.name} changed while it was being loaded. Try again.")
            on_failure.pop_all()
        return model


async def wait_with_keep_alive(event: asyncio.Event, keep_alive: Callable[[], object]) -> None:
    """Wait for an event. `keep_alive` runs at intervals, so that no client's timeout expires."""
    while not event.is_set():
        keep_alive()
        with anyio.move_on_after(REPORT_INTERVAL):
            await event.wait()
