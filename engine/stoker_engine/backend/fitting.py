"""Decides where a model's layers go and how large its context is, so that both fit in memory.

This is plain logic over the sizes that `measuring.py` gets from llama.cpp. When memory is short,
these are given up in order: large batches, slots, the context down to a useful size, the experts
of the first layers, and the first layers themselves. A cell holds one token's keys and values, and
a slot holds one sequence.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

from stoker_engine.backend.devices import GpuDevice
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions
from stoker_protocol.results import DeviceUse, LoadPlan

HOST = "CPU"
MIN_BATCH = 512

_DEFAULT_CONTEXT, _USEFUL_CONTEXT, _EMBEDDING_CONTEXT = 32_768, 8192, 8192
_BLOCK_CELLS = 256  # llama.cpp rounds a context up to a multiple of this many cells.
_MAX_SLOTS, _MAX_RECURRENT_SLOTS = 96, 32
_MIN_PREFERRED_SLOTS, _USEFUL_SLOTS, _MIN_SLOTS = 16, 8, 4
_EMBEDDING_SLOTS = 64
_LARGE_BATCHES = (2048, 1024)
# When the weights do not all fit, a larger batch and more slots are still chosen if each needs at
# most this share of the GPUs' memory.
_SMALL_INCREASE_SHARE = 1 / 8
# As in llama.cpp, this much of each GPU stays free for the driver and for temporary buffers.
_MAX_GPU_MARGIN, _GPU_MARGIN_SHARE = 2**30, 1 / 8
# This much RAM stays free for compute buffers and for other programs.
_MAX_HOST_MARGIN, _HOST_MARGIN_SHARE = 2**31, 0.1
# Layers that do not fit are still divided in proportion, because the context may yet shrink.
_MAX_FILL_PER_MILLE = 100_000


class ContextShape(NamedTuple):
    """The sizes that a llama.cpp context is created with."""

    cells: int
    slots: int
    batch: int


class Placement(NamedTuple):
    """Where a model's weights go. The default is the CPU alone."""

    gpu_layers: tuple[tuple[GpuDevice, int], ...] = ()
    """Each GPU with its number of layers. These are the model's last layers, in order."""
    cpu_expert_layers: int = 0
    """How many of the model's first layers keep their experts in host memory."""
    mtp_layers: int = 0
    """How many multi-token prediction layers lie before the output layer."""

    @property
    def offloaded(self) -> int:
        return sum(count for _, count in self.gpu_layers)


class LayerWeights(NamedTuple):
    """The bytes of one layer's weights."""

    dense: int
    experts: int = 0


class ContextCost(NamedTuple):
    """The bytes that a context needs."""

    by_layer: list[int]
    """Each layer's KV cache and recurrent state, which are on the same device as the layer."""
    compute: Mapping[str, int]
    """The compute buffer on each device."""

    def with_drafter(self, drafter: "ContextCost") -> "ContextCost":
        """Add the context of a draft model or an MTP head, which is with the output layer."""
        *layers, output = self.by_layer
        compute = Counter(self.compute) + Counter(drafter.compute)
        return ContextCost([*layers, output + sum(drafter.by_layer)], compute)


@dataclass(frozen=True)
class ModelSizes:
    """What fitting needs to know about a model."""

    layers: list[LayerWeights]
    """The last is the output layer."""
    input_bytes: int
    """The token embeddings, which always stay in host memory."""
    measure_context: Callable[[Placement, ContextShape], ContextCost]
    trained_context: int
    tied_output_bytes: int = 0
    """The copy of the token embeddings that a GPU needs, if the output layer shares them."""
    lazy_bytes: int = 0
    """Per-layer token embeddings so large that llama.cpp reads their rows from disk on demand."""
    projector_bytes: int = 0
    min_batch: int = MIN_BATCH
    mtp_layers: int = 0
    sliding_window: int = 0
    recurrent: bool = False
    embeds: bool = False
    pools_last_token: bool = False
    """True of an embedding model whose attention is causal and whose vector is its last token's."""
    draft_bytes: int = 0
    """The weights of a draft model or an MTP head, which the other sizes include."""
    uses_mtp: bool = False

    @property
    def default_context(self) -> int:
        """The context size for a caller who sets none, if memory allows."""
        limit = _EMBEDDING_CONTEXT if self.embeds else _DEFAULT_CONTEXT
        return min(self.trained_context or limit, limit)


class FreeMemory(NamedTuple):
    """The memory that a load may use."""

    gpus: list[GpuDevice]
    host_bytes: int
    budget_bytes: int = 2**62
    """The pool's limit on the weights and the context together."""


class Fit(NamedTuple):
    """The outcome of fitting: what llama.cpp is told, and what the client is told."""

    placement: Placement
    shape: ContextShape
    plan: LoadPlan
    default_context: int
    """The context size that a caller who sets none would get with enough memory."""


def fit_model(model: ModelSizes, memory: FreeMemory, options: ChatOptions) -> Fit:
    """Choose a placement and a context. Whatever the options set is kept, or the call fails."""
    return _Fitter(model, memory, options).fit()


def memory_range(model: ModelSizes, options: ChatOptions) -> tuple[int, int]:
    """The bytes of the weights and the context: with the smallest context, and with the usual."""
    preferred, _, minimum = _context_shapes(model, options)
    totals = (_device_use(model, Placement(), shape) for shape in (minimum, preferred))
    low, high = (sum(each.resident_bytes for each in uses) for uses in totals)
    return low, high


def usable_bytes(gpu: GpuDevice, *, margin_share: float = 1.0) -> int:
    margin = min(_MAX_GPU_MARGIN, gpu.total_bytes * _GPU_MARGIN_SHARE)
    return max(int(gpu.free_bytes - margin * margin_share), 0)


def usable_host_bytes(available: int) -> int:
    return int(available - min(_MAX_HOST_MARGIN, available * _HOST_MARGIN_SHARE))


class _Fitter:
    """The search for one model's fit."""

    def __init__(self, model: ModelSizes, memory: FreeMemory, options: ChatOptions) -> None:
        self._model, self._memory, self._options = model, memory, options
        # A caller who sets the layers has chosen to fill the GPU, and gets most of the margin.
        share = 1.0 if options.gpu_layers is None else 0.25
        self._room = {gpu.name: usable_bytes(gpu, margin_share=share) for gpu in memory.gpus}
        self._offload_choices = list(self._list_offload_choices())

    def fit(self) -> Fit:
        preferred, useful, minimum = _context_shapes(self._model, self._options)
        placement = self._split(*self._offload_choices[0], preferred)
        if placement.gpu_layers and not self._model.embeds:
            preferred = preferred._replace(batch=max(preferred.batch, _LARGE_BATCHES[0]))
        if self._fits(placement, preferred):
            return self._result(placement, preferred)
        if placement.gpu_layers:
            placement, useful = self._place(useful, minimum.slots)
        if not placement.gpu_layers:
            useful = useful._replace(batch=minimum.batch)
            preferred = preferred._replace(batch=minimum.batch)
        shapes = [*_shrink(preferred, useful), *_shrink(useful, minimum)]
        index = bisect(shapes, False, key=lambda shape: self._fits(placement, shape))
        if index == len(shapes):
            raise self._error(placement, minimum)
        return self._result(placement, shapes[index])

    def _list_offload_choices(self) -> Iterator[tuple[int, int]]:
        """Yield (layers on GPUs, layers whose experts are on the CPU), from the fastest down."""
        options, layers = self._options, self._model.layers
        count = _count(options.gpu_layers, len(layers)) if self._memory.gpus else 0
        moe = [index + 1 for index, layer in enumerate(layers) if layer.experts]
        expert_counts = [0, *moe]
        if options.cpu_expert_layers is not None:
            expert_counts = [_count(options.cpu_expert_layers, expert_counts[-1])]
        yield from ((count, experts) for experts in expert_counts)
        if options.gpu_layers is None:
            yield from ((fewer, expert_counts[-1]) for fewer in reversed(range(count)))

    def _place(self, shape: ContextShape, min_slots: int) -> tuple[Placement, ContextShape]:
        """Offload as much as fits beside this context, whose slots and batch may be changed."""

        def fits(choice: tuple[int, int]) -> bool:
            uses = _device_use(self._model, self._split(*choice, shape), shape)[:-1]
            return all(use.total_bytes <= self._room[use.device] for use in uses)

        choices = self._offload_choices
        fastest = self._split(*choices[0], shape)
        if not fits(choices[0]):
            fewer_slots = shape._replace(slots=min_slots)
            shape = shape if self._is_small_increase(fastest, fewer_slots, shape) else fewer_slots
        if fits(choices[0]):
            return self._split(*choices[0], shape), shape
        if not self._model.embeds:
            # Each batch copies the host's weights to the GPU, so large batches pay off.
            larger = (shape._replace(batch=max(size, shape.batch)) for size in _LARGE_BATCHES)
            shape = next((s for s in larger if self._is_small_increase(fastest, shape, s)), shape)
        index = bisect(choices, False, hi=len(choices) - 1, key=fits)
        return self._split(*choices[index], shape), shape

    def _split(self, count: int, cpu_expert_layers: int, shape: ContextShape) -> Placement:
        """Divide the last `count` layers among the GPUs, by `tensor_split` or by free memory."""
        if not count:
            return Placement()
        gpus, shares = self._memory.gpus, self._options.tensor_split

        def place(counts: list[int]) -> Placement:
            gpu_layers = tuple(each for each in zip(gpus, counts, strict=True) if each[1])
            return Placement(gpu_layers, cpu_expert_layers, self._model.mtp_layers)

        if shares:
            return place(_divide_by_shares(count, shares))
        gpus = [gpu for gpu in gpus if self._room[gpu.name]] or gpus[:1]
        while len(gpus) > 1:
            even = place(_divide_by_shares(count, [1] * len(gpus)))
            counts = self._divide_by_room(gpus, even, shape)
            if all(counts):
                return place(counts)
            # The projector and the largest compute buffers move if the first or last GPU is unused.
            gpus = [*compress(gpus, counts)]
        return place([count])

    def _divide_by_room(
        self, gpus: list[GpuDevice], sample: Placement, shape: ContextShape
    ) -> list[int]:
        """Divide the layers of `sample` by the room that is left beside its compute buffers."""
        model = self._model
        cost = model.measure_context(sample, shape)
        sizes = [
            layer.dense + layer.experts * (index >= sample.cpu_expert_layers) + cost.by_layer[index]
            for index, layer in enumerate(model.layers)
        ][-sample.offloaded :]
        sizes[-1] += model.tied_output_bytes
        largest = max(cost.compute.get(gpu.name, 0) for gpu in gpus)
        rooms = [self._room[gpu.name] - cost.compute.get(gpu.name, largest) for gpu in gpus]
        rooms[0] -= _projector_on_gpu(model)
        return _divide_by_capacity(sizes, rooms)

    def _is_small_increase(
        self, placement: Placement, small: ContextShape, large: ContextShape
    ) -> bool:
        """Whether the larger context takes little more of the GPUs' memory."""
        before, after = (
            sum(use.total_bytes for use in _device_use(self._model, placement, shape)[:-1])
            for shape in (small, large)
        )
        return after - before <= _SMALL_INCREASE_SHARE * sum(self._room.values())

    def _fits(self, placement: Placement, shape: ContextShape) -> bool:
        return all(needed <= limit for _, needed, limit in self._limits(placement, shape))

    def _limits(self, placement: Placement, shape: ContextShape) -> Iterator[tuple[str, int, int]]:
        """Yield each memory's name, the bytes that are needed in it, and the bytes that it has."""
        *on_gpus, on_host = uses = _device_use(self._model, placement, shape)
        host_needed = on_host.resident_bytes
        host_limit = usable_host_bytes(self._memory.host_bytes)
        for use, (gpu, _) in zip(on_gpus, placement.gpu_layers, strict=True):
            yield gpu.name, use.total_bytes, self._room[gpu.name]
            if gpu.shares_host_memory:
                # macOS grants the GPU its memory by compressing other programs' if it must.
                host_needed += use.total_bytes
                host_limit = max(host_limit, gpu.free_bytes)
        yield "RAM", host_needed, host_limit
        resident = sum(use.resident_bytes for use in uses)
        yield "the pool's budget", resident, self._memory.budget_bytes

    def _error(self, placement: Placement, shape: ContextShape) -> ModelLoadError:
        limits = self._limits(placement, shape)
        name, needed, limit = next(each for each in limits if each[1] > each[2])
        size = self._options.context_window_size or shape.cells
        hint = " Leave `gpu_layers` unset to offload what fits." if name in self._room else ""
        return ModelLoadError(
            f"The model with a context of {size} tokens does not fit in {name}: it needs"
            f" {format_size(needed)}, and {format_size(limit)} can be used.{hint}",
            wanted=size,
            needed=needed,
            limit=limit,
        )

    def _result(self, placement: Placement, shape: ContextShape) -> Fit:
        model = self._model
        size = min(self._options.context_window_size or model.default_context, shape.cells)
        first_offloaded = len(model.layers) - placement.offloaded
        split_layers = model.layers[first_offloaded : placement.cpu_expert_layers]
        plan = LoadPlan(
            context_size=size,
            max_batch=shape.batch,
            slots=shape.slots,
            cpu_expert_layers=sum(bool(layer.experts) for layer in split_layers),
            devices=_device_use(model, placement, shape),
            draft_bytes=model.draft_bytes,
            mtp=model.uses_mtp,
        )
        return Fit(placement, shape, plan, model.default_context)


def _divide_by_shares(count: int, shares: Sequence[float]) -> list[int]:
    ends = [round(count * end / (sum(shares) or 1)) for end in accumulate(shares[:-1])]
    return [end - start for start, end in pairwise([0, *ends, count])]


def _divide_by_capacity(sizes: list[int], capacities: list[int]) -> list[int]:
    """Give each GPU a run of layers, so that the fullest is filled as little as possible."""
    totals = [0, *accumulate(sizes)]

    def ends(per_mille: int) -> list[int]:
        """Where each run ends, if each GPU is filled to this share of its capacity."""
        result = [0]
        for capacity in capacities:
            limit = totals[result[-1]] + max(capacity, 0) * per_mille // 1000
            result.append(bisect(totals, limit) - 1)
        return result

    fill = bisect(range(_MAX_FILL_PER_MILLE), False, key=lambda each: ends(each)[-1] == len(sizes))
    return [end - start for start, end in pairwise([*ends(fill)[:-1], len(sizes)])]


def _device_use(model: ModelSizes, placement: Placement, shape: ContextShape) -> list[DeviceUse]:
    """What each GPU of the placement holds, and last what the host holds."""
    cost = model.measure_context(placement, shape)
    host_layers = len(model.layers) - placement.offloaded
    host = DeviceUse(HOST, host_layers, model.input_bytes, 0, cost.compute.get(HOST, 0))
    gpus = [
        DeviceUse(gpu.name, count, 0, 0, cost.compute.get(gpu.name, 0))
        for gpu, count in placement.gpu_layers
    ]
    owners = [use for use in (host, *gpus) for _ in range(use.layers)]
    for index, (layer, owner) in enumerate(zip(model.layers, owners, strict=True)):
        owner.weight_bytes += layer.dense
        owner.context_bytes += cost.by_layer[index]
        (host if index < placement.cpu_expert_layers else owner).weight_bytes += layer.experts
    (gpus[0] if gpus else host).weight_bytes += model.projector_bytes
    if gpus:
        gpus[0].compute_bytes += _projector_on_gpu(model) - model.projector_bytes
        gpus[-1].weight_bytes += model.tied_output_bytes
        if placement.gpu_layers[-1][0].is_metal:  # It maps the same pages, and makes no copy.
            host.weight_bytes -= model.tied_output_bytes
    if any(gpu.integrated for gpu, _ in placement.gpu_layers):  # These turn memory mapping off.
        host.weight_bytes += model.lazy_bytes
    return [*gpus, host]


def _projector_on_gpu(model: ModelSizes) -> int:
    """The C API cannot measure a projector's compute buffer, so half its weights are reserved."""
    return model.projector_bytes * 3 // 2


def _context_shapes(
    model: ModelSizes, options: ChatOptions
) -> tuple[ContextShape, ContextShape, ContextShape]:
    """The preferred context, the one that is worth giving up layers for, and the smallest."""
    requested = options.context_window_size
    size = requested or model.default_context
    if model.embeds and size > model.trained_context > 0:
        # llama.cpp aborts the process on a position beyond the model's trained context.
        message = f"This model has only {model.trained_context} positions, and not {size}"
        raise ModelLoadError(message, wanted=size, limit=model.trained_context)
    if model.embeds:
        # llama.cpp aborts the process if such a batch does not divide evenly among the slots.
        size = _padded(size, _EMBEDDING_SLOTS)
        # Non-causal attention and mean pooling need a whole input in one batch. Other models get
        # small batches, since llama.cpp computes logits for every token: 5 GB for 8,192 of Qwen3's.
        batch = min(size, MIN_BATCH) if model.pools_last_token else size
        return (shape := ContextShape(size, _EMBEDDING_SLOTS, batch)), shape, shape
    # A small context gets up to four times its size, so that several long chats can run at once.
    cells = _padded(max(size, min(4 * size, 16_384)))
    slots = useful_slots = min_slots = _MAX_SLOTS
    if model.recurrent or model.sliding_window:  # Each slot has its own state or window.
        slots = _MAX_RECURRENT_SLOTS if model.recurrent else slots
        useful_slots, min_slots = _USEFUL_SLOTS, _MIN_SLOTS
        # Choose the slots so that the window cache has about half the context's cells. llama.cpp
        # caps that cache at the context's size, so once it is reached, more slots cost nothing.
        if 0 < _MIN_PREFERRED_SLOTS * model.sliding_window < cells:
            slots = max(min(cells // 2 // model.sliding_window, slots), _MIN_PREFERRED_SLOTS)
    useful_cells = _padded(requested or min(size, _USEFUL_CONTEXT))
    return (
        ContextShape(cells, slots, model.min_batch),
        ContextShape(useful_cells, useful_slots, model.min_batch),
        ContextShape(_padded(requested or 1), min_slots, model.min_batch),
    )


def _shrink(shape: ContextShape, floor: ContextShape) -> Iterator[ContextShape]:
    """Yield ever smaller contexts, from `shape` down to `floor`."""
    yield shape
    if shape.batch > floor.batch:
        yield (shape := shape._replace(batch=floor.batch))
    while shape.slots > floor.slots:
        yield (shape := shape._replace(slots=max(shape.slots // 2, floor.slots)))
    while shape.cells > floor.cells:
        cells = max(shape.cells - _padded(shape.cells // 16), floor.cells)
        yield (shape := shape._replace(cells=cells))


def _count(option: int | None, total: int) -> int:
    return total if option in (None, -1) else min(option, total)


def _padded(cells: int, multiple: int = _BLOCK_CELLS) -> int:
    return -(-cells // multiple) * multiple


def format_size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
