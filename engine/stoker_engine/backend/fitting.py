"""Sizes a context's KV cache to the memory that is free after the weights are loaded.

A cell holds one token's keys and values. A slot holds one sequence.
"""

from collections import Counter
from contextlib import closing

from stoker_engine.backend.context import LlamaContext
from stoker_engine.backend.devices import find_gpus
from stoker_engine.backend.weights import Weights
from stoker_engine.runtime.host import available_memory
from stoker_protocol.errors import ModelLoadError

DEFAULT_CONTEXT = 32_768
_BLOCK_CELLS = 256  # llama.cpp rounds a context up to a multiple of this many cells.
_USABLE_FRACTION = 0.8  # The rest is for compute buffers and for other programs.
_MAX_SLOTS, _MAX_RECURRENT_SLOTS, _MIN_SLOTS = 96, 32, 4
_HOST, _BUDGET = "the host", "the pool's budget"


def default_context_size(trained: int) -> int:
    """The context size for a caller who sets none, given the size that the model was trained on."""
    return min(trained or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def preferred_cells(size: int) -> int:
    """The KV cache size for a context size, if memory allows.

    A small context gets up to four times its size, so that several long chats can run at once.
    """
    return padded_cells(max(size, min(4 * size, 16_384)))


def padded_cells(cells: int) -> int:
    return -(-cells // _BLOCK_CELLS) * _BLOCK_CELLS


def fit_context(
    weights: Weights, requested: int | None, threads: int, max_bytes: int
) -> tuple[LlamaContext, int]:
    """Create a context, and return it with the maximum number of tokens for one sequence.

    The default context size is lowered until it fits. A `requested` size fits or raises.
    """
    size = requested or default_context_size(weights.trained_context)
    slots, max_cells = _measure_capacity(weights, threads, max_bytes)
    cells = min(preferred_cells(size), max_cells)
    while cells >= (requested or min(size, _BLOCK_CELLS)):
        try:
            return LlamaContext(weights, max(cells, _BLOCK_CELLS), slots, threads), min(size, cells)
        except ModelLoadError:
            if cells <= max(requested or 0, _BLOCK_CELLS):
                raise
            cells = max(cells // 2 // _BLOCK_CELLS * _BLOCK_CELLS, requested or _BLOCK_CELLS)
    raise ModelLoadError(
        f"A context of {size} tokens does not fit: the memory that it may use holds {max_cells}",
        wanted=size,
        limit=max_cells,
    )


def _measure_capacity(weights: Weights, threads: int, max_bytes: int) -> tuple[int, int]:
    """Return how many slots and cells fit, by extrapolating from the smallest possible context.

    Three limits apply: each GPU's memory, the host's memory, and the pool's budget.
    """
    free = {gpu.name: gpu.free_bytes * _USABLE_FRACTION for gpu in find_gpus()}
    # The system counts memory-mapped weights as available, but every step needs them in memory.
    free[_HOST] = (available_memory() - weights.mapped_bytes) * _USABLE_FRACTION

    def by_memory(sizes: Counter[str]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for device, size in sizes.items():
            totals[device if device in free else _HOST] += size
        return totals

    with closing(LlamaContext(weights, _BLOCK_CELLS, 1, threads)) as probe:
        per_block, per_slot = by_memory(probe.cell_bytes), by_memory(probe.state_bytes)
    max_slots = _MAX_RECURRENT_SLOTS if weights.recurrent else _MAX_SLOTS
    free[_BUDGET] = max_bytes
    for sizes in (per_block, per_slot):
        sizes.update({_BUDGET: sizes.total()} if sizes else {})
    # Each slot's recurrent state has a fixed size. Those states may take half of each memory.
    slots = min([max_slots, *(int(free[memory] / 2 / size) for memory, size in per_slot.items())])
    slots = max(slots, _MIN_SLOTS)
    left = {memory: free[memory] - slots * per_slot[memory] for memory in per_block}
    blocks = [left[memory] // size for memory, size in per_block.items()]
    return slots, max(int(min(blocks, default=2**23)), 0) * _BLOCK_CELLS
