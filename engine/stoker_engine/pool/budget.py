"""The pool's memory budget: what a model needs, and which models must be evicted for it."""

from typing import NamedTuple

from stoker_engine.backend.devices import choose_gpus, find_gpus
from stoker_engine.backend.fitting import format_size, usable_bytes, usable_host_bytes
from stoker_engine.pool.entry import PoolEntry
from stoker_engine.runtime.host import available_memory
from stoker_engine.store.files import ModelFiles
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions
from stoker_protocol.settings import PoolSettings

_USABLE_FRACTION = 0.9  # The rest is left for compute buffers.


class MemoryEstimate(NamedTuple):
    """The bytes that a model needs for its weights, projector and KV cache."""

    minimum: int
    """With the smallest acceptable KV cache."""
    preferred: int
    """With the KV cache that the model gets when memory is plentiful."""


class MemoryBudget:
    """The limits on the total size and the number of loaded models."""

    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._max_models = settings.max_models or 2**31
        self.measure()

    def measure(self, held_on_gpus: int = 0) -> None:
        """Set the limits from the free memory, and from what this pool's models hold on GPUs."""
        settings = self._settings
        gpus = choose_gpus(find_gpus(), ChatOptions())
        on_gpus, on_host = sum(map(usable_bytes, gpus)) + held_on_gpus, available_memory()
        unified = any(gpu.shares_host_memory for gpu in gpus)
        in_ram = usable_host_bytes(on_host) if gpus else 0
        total = max(on_gpus, in_ram) if unified else on_gpus + in_ram
        self.bytes = settings.max_bytes or int(_USABLE_FRACTION * (on_gpus or on_host))
        self.ceiling = settings.max_bytes or max(total, self.bytes)
        """The limit for a model that is too large for the GPUs, and is partly kept in RAM."""

    def clearly_fits(self, files: ModelFiles) -> bool:
        """Whether a model is so far below the budget that its slow estimate can be skipped."""
        size = sum(path.stat().st_size for path in files.paths_with_draft)
        return size + 2**30 < self.bytes // 2

    def has_room(self, size: int, entries: list[PoolEntry]) -> bool:
        """Whether another model of this size fits beside these."""
        used = sum(entry.model.memory_bytes for entry in entries)
        return used + size <= self.bytes and len(entries) < self._max_models

    def plan(
        self, name: str, estimate: MemoryEstimate, entries: list[PoolEntry]
    ) -> tuple[list[PoolEntry], int]:
        """Return the models to evict for a new one, and the bytes that it may then use."""
        available = self.available_bytes(name, estimate, entries)
        victims = self._victims(min(estimate.preferred, available), entries)
        kept = (entry for entry in entries if not entry.pinned and entry not in victims)
        return victims, available - sum(entry.model.memory_bytes for entry in kept)

    def available_bytes(self, name: str, estimate: MemoryEstimate, entries: list[PoolEntry]) -> int:
        """The bytes that are available once every model that is not pinned has been evicted."""
        pinned = [entry for entry in entries if entry.pinned]
        pinned_bytes = sum(entry.model.memory_bytes for entry in pinned)
        limit = self.bytes if 0 < estimate.preferred <= self.bytes - pinned_bytes else self.ceiling
        names = ", ".join(entry.name for entry in pinned)
        if len(pinned) >= self._max_models:
            message = f"{name} does not fit: {names} are pinned, and max_models is {len(pinned)}"
            raise ModelLoadError(message, limit=self._max_models)
        if estimate.minimum > limit - pinned_bytes:
            message = (
                f"{name} does not fit: it needs {format_size(estimate.minimum)}, and the budget is"
            )
            held = (
                f", of which the pinned {names} hold {format_size(pinned_bytes)}" if pinned else ""
            )
            raise ModelLoadError(
                f"{message} {format_size(limit)}{held}",
                needed=estimate.minimum,
                limit=limit,
                pinned=pinned_bytes,
            )
        return limit - pinned_bytes

    def _victims(self, size: int, entries: list[PoolEntry]) -> list[PoolEntry]:
        """Choose the models to evict: idle ones first, and the least recently used first."""
        kept, victims = [*entries], []
        for entry in sorted(entries, key=lambda each: (each.users > 0, each.used_at)):
            if not entry.pinned and not self.has_room(size, kept):
                kept.remove(entry)
                victims.append(entry)
        return victims
