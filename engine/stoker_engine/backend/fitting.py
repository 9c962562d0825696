"""Sizes a context to the memory that is free once the weights are in."""

from collections import Counter
from contextlib import closing

from stoker_engine.backend.context import LlamaContext
from stoker_engine.backend.devices import find_gpus
from stoker_engine.backend.weights import Weights
from stoker_engine.runtime.host import available_memory
from stoker_protocol.errors import ModelLoadError

DEFAULT_CONTEXT = 32_768
_PAGE = 256  # llama.cpp rounds a context up to a multiple of this.
_SHARE = 0.8  # The rest is for compute buffers and for other programs.
_SLOTS, _RECURRENT_SLOTS, _FEWEST_SLOTS = 96, 32, 4
_HOST, _BUDGET = "the host", "the pool's budget"


def natural_size(trained: int) -> int:
    return min(trained or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def cells_for(size: int) -> int:
    """Small windows get cells for several, so that a few long chats need not take turns."""
    return whole_pages(max(size, min(4 * size, 16_384)))


def whole_pages(cells: int) -> int:
    return -(-cells // _PAGE) * _PAGE


def fit_context(
    weights: Weights, wanted: int | None, threads: int, most_bytes: int
) -> tuple[LlamaContext, int]:
    """Make a context, and return it with the most tokens that one generation may have in it."""
    size = wanted or natural_size(weights.trained_context)
    slots, room = _measure(weights, threads, most_bytes)
    cells = min(cells_for(size), room)
    while cells >= (wanted or min(size, _PAGE)):
        try:
            return LlamaContext(weights, max(cells, _PAGE), slots, threads), min(size, cells)
        except ModelLoadError:
            if cells <= max(wanted or 0, _PAGE):
                raise
            cells = max(cells // 2 // _PAGE * _PAGE, wanted or _PAGE)
    raise ModelLoadError(
        f"A context of {size} tokens does not fit: the memory that it may use holds {room}",
        wanted=size,
        limit=room,
    )


def _measure(weights: Weights, threads: int, most_bytes: int) -> tuple[int, int]:
    """How many slots and cells fit, judged from the buffers of the smallest possible context."""
    free = {gpu.name: gpu.free_bytes * _SHARE for gpu in find_gpus()}
    # Mapped weights count as available, but evicting them would mean reading the disk each step.
    free[_HOST] = (available_memory() - weights.mapped_bytes) * _SHARE

    def by_place(sizes: Counter[str]) -> Counter[str]:
        places: Counter[str] = Counter()
        for device, size in sizes.items():
            places[device if device in free else _HOST] += size
        return places

    with closing(LlamaContext(weights, _PAGE, 1, threads)) as probe:
        per_page, per_slot = by_place(probe.cell_bytes), by_place(probe.state_bytes)
    most = _RECURRENT_SLOTS if weights.recurrent else _SLOTS
    free[_BUDGET] = most_bytes
    for sizes in (per_page, per_slot):
        sizes.update({_BUDGET: sizes.total()} if sizes else {})
    slots = min([most, *(int(free[place] / 2 / size) for place, size in per_slot.items())])
    slots = max(slots, _FEWEST_SLOTS)
    pages = [(free[place] - slots * per_slot[place]) // size for place, size in per_page.items()]
    return slots, max(int(min(pages, default=2**23)), 0) * _PAGE
