"""Loads models into the pool, one at a time, once there is room for them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import anyio

from stoker_engine.models.model import LOAD_OPTIONS, LoadedModel
from stoker_engine.pool.budget import MemoryBudget, MemoryEstimate
from stoker_engine.pool.entry import ModelSpec, PoolEntry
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
from stoker_protocol.errors import AbortedError, ModelLoadError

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
                    needed = estimate or MemoryEstimate(0, 0)
                    victims, max_bytes = self._budget.plan(spec.name, needed, [*self._registry])
                    if eviction.update(victims):
                        job.report("load", 0, LOAD_STEPS)
                        await self._registry.evict_and_wait(victims)
                        return await self._load_entry(spec, files, max_bytes, job)
                with anyio.move_on_after(eviction.next_deadline - time.monotonic()):
                    await wait_with_keep_alive(self._registry.changed, while_waiting)

    async def _load_entry(
        self, spec: ModelSpec, files: ModelFiles, max_bytes: int, job: SharedJob[None]
    ) -> None:
        started_at = time.monotonic()
        model = await run_on_new_thread(partial(self._create_model, spec, files, max_bytes, job))
        if job.abandoned:  # Every request that waited for this load was cancelled.
            return await run_on_new_thread(model.close)
        seconds = time.monotonic() - started_at
        self._registry.add(PoolEntry(model, spec, files, seconds, {spec.source}))
        info = model.describe(spec.name)
        log.info("Loaded %s on %s, context %d", spec.name, info.device, info.context_size)

    def _create_model(
        self, spec: ModelSpec, files: ModelFiles, max_bytes: int, job: SharedJob[None]
    ) -> LoadedModel:
        """Load the weights and create the context. This runs on a job thread."""

        def on_progress(done: float) -> bool:
            try:
                job.report("load", int(done * (LOAD_STEPS - 1)), LOAD_STEPS)
            except AbortedError:
                return False
            return True

        model = spec.loader(files).load(max_bytes, self._threads, on_progress)
        with ExitStack() as on_failure:
            on_failure.callback(model.close)
            if not files.are_unchanged() and spec.fetch(self._store, job.report) != files:
                raise ModelLoadError(f"{spec.name} changed while it was being loaded. Try again.")
            on_failure.pop_all()
        return model


async def wait_with_keep_alive(event: asyncio.Event, keep_alive: Callable[[], object]) -> None:
    """Wait for an event. `keep_alive` runs at intervals, so that no client's timeout expires."""
    while not event.is_set():
        keep_alive()
        with anyio.move_on_after(REPORT_INTERVAL):
            await event.wait()
