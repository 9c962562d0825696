"""How much memory the models may have, how much one needs, and which must leave for it."""

from typing import NamedTuple

from stoker_engine.backend.devices import find_gpus
from stoker_engine.backend.fitting import cells_for, natural_size, whole_pages
from stoker_engine.backend.weights import read_shape
from stoker_engine.models.model import projector_bytes
from stoker_engine.pool.entry import PoolEntry
from stoker_engine.runtime.host import available_memory
from stoker_engine.store.files import ModelFiles
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions
from stoker_protocol.settings import PoolSettings

_SHARE = 0.9  # The rest is for compute buffers.
_ROUNDING = 2**16  # llama.cpp gives a buffer's size in hundredths of a MiB.


class MemoryEstimate(NamedTuple):
    least: int
    """With the smallest context that will do."""
    most: int

    @classmethod
    def for_model(cls, files: ModelFiles, options: ChatOptions) -> "MemoryEstimate":
        """This reads the model's header, so it is slow."""
        shape, chosen = read_shape(files.paths, options), options.context_window_size
        weights = shape.weight_bytes + projector_bytes(files) + _ROUNDING
        cells = (whole_pages(chosen or 1), cells_for(chosen or natural_size(shape.trained_context)))
        return cls(*(weights + each * shape.cache_bytes_per_token for each in cells))


class MemoryBudget:
    def __init__(self, settings: PoolSettings) -> None:
        on_gpus, on_host = sum(gpu.free_bytes for gpu in find_gpus()), available_memory()
        self._most_models = settings.max_models or 2**31
        self.bytes = settings.max_bytes or int(_SHARE * (on_gpus or on_host))
        self.ceiling = settings.max_bytes or int(_SHARE * (on_gpus + on_host))
        """For a model that is too large for the GPUs alone, and spills into the host's memory."""

    def is_ample_for(self, files: ModelFiles) -> bool:
        """Whether a model that is alone can do without being measured, which slows a restart."""
        return sum(path.stat().st_size for path in files.paths) + 2**30 < self.bytes // 2

    def plan(
        self, name: str, need: MemoryEstimate, entries: list[PoolEntry]
    ) -> tuple[list[PoolEntry], int]:
        """The models that must leave for a new one, and the bytes that it then may take."""
        allowance = self._allowance(name, need, entries)
        victims = self._victims(min(need.most, allowance), entries)
        staying = (each for each in entries if not each.pinned and each not in victims)
        return victims, allowance - sum(each.model.memory_bytes for each in staying)

    def _allowance(self, name: str, need: MemoryEstimate, entries: list[PoolEntry]) -> int:
        """The bytes that a model gets, once all that can leave for it have."""
        pinned = [each for each in entries if each.pinned]
        taken = sum(each.model.memory_bytes for each in pinned)
        limit = self.bytes if 0 < need.least <= self.bytes - taken else self.ceiling
        names = ", ".join(each.name for each in pinned)
        if len(pinned) >= self._most_models:
            message = f"{name} does not fit: {names} are pinned, and max_models is {len(pinned)}"
            raise ModelLoadError(message, limit=self._most_models)
        if need.least > limit - taken:
            message = f"{name} does not fit: it needs {_size(need.least)}, and the budget is"
            held = f", of which the pinned {names} hold {_size(taken)}" if pinned else ""
            raise ModelLoadError(
                f"{message} {_size(limit)}{held}", needed=need.least, limit=limit, pinned=taken
            )
        return limit - taken

    def _victims(self, size: int, entries: list[PoolEntry]) -> list[PoolEntry]:
        """Those that must leave for a model of this size: the idle first, the oldest first."""
        staying, leaving = [*entries], []
        for entry in sorted(entries, key=lambda each: (each.users > 0, each.used_at)):
            fits = sum(each.model.memory_bytes for each in staying) + size <= self.bytes
            if not entry.pinned and not (fits and len(staying) < self._most_models):
                staying.remove(entry)
                leaving.append(entry)
        return leaving


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
