"""A llama.cpp context: the sequences' memory, and the step that advances them.

One thread uses it at a time: the loader, and then the decode thread.

Part of an image, as a language model reads it.
"""

import ctypes
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as native
from numpy.typing import NDArray

from stoker_engine.backend.interruption import AbortSignal
from stoker_engine.backend.native_log import capture_log
from stoker_engine.backend.weights import Weights
from stoker_protocol.errors import InternalError, ModelLoadError


class Patches(NamedTuple):
    rows: NDArray[np.float32]
    offsets: NDArray[np.int32]
    """Each row's time, y, x and depth, from the slot's position. Most models read only time."""
    causal: bool


Logits = NDArray[np.float32]


class BatchEntry(NamedTuple):
    slot: int
    position: int
    tokens: list[int]
    outputs: int
    """How many of the last tokens need logits."""
    patches: Patches | None = None
    """What the tokens stand for, if they are an image's."""


MAX_BATCH = 512
_ABORTED = 2
_TILE = 64
_MOST_CELLS_MIXED = 1024
_NO_ABORT_CALLBACK: Any = (native.ggml_abort_callback(), None)


class LlamaContext:
    def __init__(self, weights: Weights, cells: int, slots: int, threads: int) -> None:
        params = native.llama_context_default_params()
        params.n_ctx = cells
        params.n_batch = params.n_ubatch = MAX_BATCH
        params.n_seq_max = params.n_outputs_max = slots
        params.n_threads = params.n_threads_batch = threads
        # One pool of cells for all sequences, so that a shared prefix is stored once. A full-size
        # sliding cache makes every kind of attention memory fill at the same rate.
        params.kv_unified = params.swa_full = True
        options, flash = weights.options, weights.options.flash_attention
        # Whoever runs float32 weights wants results that do not vary with the batch's shape, and
        # flash attention rounds to float16.
        self.cache_type = options.kv_cache_type or (
            "f32" if weights.float32 and not flash else "f16"
        )
        params.type_k = params.type_v = getattr(native, f"GGML_TYPE_{self.cache_type.upper()}")
        if flash is not None or self.cache_type == "f32":
            mode = "ENABLED" if flash else "DISABLED"
            params.flash_attn_type = getattr(native, f"LLAMA_FLASH_ATTN_TYPE_{mode}")
        self.on_cpu = not weights.gpu_layers
        # A recurrent state that is left half updated cannot be repaired.
        self.interruptible = self._separates = self.on_cpu and not weights.recurrent
        self._abort: AbortSignal | None = None
        with capture_log() as heard:
            handle = native.llama_init_from_model(weights.handle, params)
        if not handle:
            raise ModelLoadError(f"Cannot make a context of {cells} tokens: {heard.reason}")
        memory = native.llama_get_memory(handle)
        if not memory:
            native.llama_free(handle)
            raise ModelLoadError(
                "This model has no memory of a sequence, so it cannot generate text"
            )
        batch = native.llama_batch_ext_init(handle)
        assert batch is not None
        self._handle, self._memory, self._batch, self._weights = handle, memory, batch, weights
        self._row = ctypes.c_float * weights.vocabulary.size

        self.cell_bytes = buffer_sizes("KV", heard.text)
        self.state_bytes = buffer_sizes("RS", heard.text)
        self.slots, self.threads = slots, threads
        self.max_batch = native.llama_n_batch(handle)
        # A purely recurrent model keeps nothing per token, so it never runs out of cells.
        self.cells = native.llama_n_ctx(handle) if self.cell_bytes else 2**62
        self.can_truncate = not weights.recurrent and not weights.window
        self.can_roll_back = not weights.recurrent
        self.version = f"{llama_cpp.__version__} {native.llama_version().decode()}"

    def decode(
        self, feeds: Sequence[BatchEntry], abort: AbortSignal | None = None
    ) -> list[list[Logits]] | None:
        """Run one step. The logits are llama.cpp's own buffer, which the next call overwrites.

        If `abort` is set in time, this returns None and the slots are as they were.
        """
        if abort is not self._abort:
            callback = (abort.callback, abort.data) if abort else _NO_ABORT_CALLBACK
            native.llama_set_abort_callback(self._handle, *callback)
            self._abort = abort
        for feed in feeds:
            if feed.patches:
                self._read_patches(feed.slot, feed.position, feed.patches)
        outputs: dict[int, list[Logits]] = {}
        for batch in _batches(feeds) if self._separates else [feeds]:
            outputs = {slot: [each.copy() for each in rows] for slot, rows in outputs.items()}
            if (more := self._run(batch)) is None:
                for feed in feeds:
                    self.truncate(feed.slot, feed.position)
                return None
            outputs |= more
        return [outputs[feed.slot] for feed in feeds]

    def _run(self, feeds: Sequence[BatchEntry]) -> dict[int, list[Logits]] | None:
        batch, position = self._batch, native.llama_pos()
        position_at = ctypes.byref(position)
        native.llama_batch_ext_clear(batch)
        outputs, index = {}, -1
        for slot, start, tokens, wanted, patches in feeds:
            for position.value, token in enumerate(() if patches else tokens, start):
                index = _added(native.llama_batch_ext_add_token(batch, slot, token))
                native.llama_batch_ext_set_pos(batch, index, position_at)
            outputs[slot] = range(index + 1 - wanted, index + 1)
            for each in outputs[slot]:
                native.llama_batch_ext_set_output_logits(batch, each, True)
        if index >= 0 and not compute_batch(self._handle, batch, self._abort):
            return None
        return {slot: [*map(self._logits, indexes)] for slot, indexes in outputs.items()}

    def _read_patches(self, slot: int, position: int, patches: Patches) -> None:
        """An image's rows get batches of their own, as not every model can mix them with tokens."""
        rows, batch = patches.rows, self._batch
        positions = patches.offsets + np.array([position, position, position, 0], np.int32)
        native.llama_set_causal_attn(self._handle, patches.causal)
        try:
            for start in range(0, len(rows), self.max_batch):
                native.llama_batch_ext_clear(batch)
                for at in range(start, min(start + self.max_batch, len(rows))):
                    row = native.llama_embd(_pointer(rows[at], ctypes.c_float), 1, rows.shape[1])
                    index = _added(native.llama_batch_ext_add_embd(batch, slot, row))
                    native.llama_batch_ext_set_pos(
                        batch, index, _pointer(positions[at], ctypes.c_int32)
                    )
                # An image's rows can share one position, so these cannot be cut out again. The
                # error makes the caller drop the slot.
                if not compute_batch(self._handle, batch, self._abort):
                    raise InternalError("llama.cpp was aborted while it read an image")
        finally:
            native.llama_set_causal_attn(self._handle, True)

    def use_threads(self, count: int) -> None:
        if count != self.threads:
            native.llama_set_n_threads(self._handle, count, count)
            self.threads = count

    def _logits(self, index: int) -> Logits:
        first = native.llama_get_logits_ith(self._handle, index)
        row = self._row.from_address(ctypes.addressof(first.contents))
        return np.frombuffer(row, np.float32)

    def shortest_prefix(self, slot: int, length: int) -> int:
        """The fewest of a slot's `length` tokens that it can be cut back to and carry on from."""
        if self._weights.recurrent:
            return length
        # llama.cpp reuses the cells that have slid out of the window. It will cut a sequence
        # back to where it needs them all the same, and then gives wrong logits.
        oldest = native.llama_memory_seq_pos_min(self._memory, slot)
        return min(oldest + self._weights.window, length) if oldest > 0 else 0

    def copy(self, source: int, target: int) -> None:
        native.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def truncate(self, slot: int, position: int) -> bool:
        return bool(native.llama_memory_seq_rm(self._memory, slot, position, -1))

    def state_size(self, slot: int) -> int:
        return int(native.llama_state_seq_get_size(self._handle, slot))

    def save(self, slot: int) -> NDArray[np.uint8]:
        state = np.empty(self.state_size(slot), np.uint8)
        size = native.llama_state_seq_get_data(self._handle, _pointer(state), len(state), slot)
        return state[:size]

    def restore(self, slot: int, state: NDArray[np.uint8]) -> bool:
        size = native.llama_state_seq_set_data(self._handle, _pointer(state), len(state), slot)
        return bool(size == len(state))

    def close(self) -> None:
        native.llama_batch_ext_free(self._batch)
        native.llama_free(self._handle)


def _batches(feeds: Sequence[BatchEntry]) -> list[Sequence[BatchEntry]]:
    """Streams with much to attend to are kept apart from prompts.

    In a batch of streams alone, each attends to its own cells. In a mixed one of a tile or more,
    a CPU computes every token against the cells of all, and then masks them.
    """
    streams = [each for each in feeds if len(each.tokens) == 1]
    prompts = [each for each in feeds if len(each.tokens) > 1]
    tiled = sum(len(each.tokens) for each in feeds) >= _TILE
    costly = tiled and sum(each.position for each in streams) > _MOST_CELLS_MIXED
    return [prompts, streams] if prompts and costly else [feeds]


def compute_batch(context: Any, batch: Any, abort: AbortSignal | None = None) -> bool:
    """Compute a batch. False if it was aborted."""
    # llama.cpp logs an abort as a failure to compute the graph.
    with capture_log(muted=lambda: bool(abort and abort.is_set())) as heard:
        code = native.llama_process(context, native.LLAMA_PROCESS_TYPE_DECODE, batch)
    if code not in (0, _ABORTED):
        raise InternalError(f"llama.cpp could not decode (code {code}): {heard.reason}")
    # A GPU returns before it has finished, and the caller times its steps.
    native.llama_synchronize(context)
    return not code


def _added(index: int) -> int:
    if index < 0:
        raise InternalError(f"llama.cpp refused a token for the batch (code {index})")
    return index


def _pointer(data: NDArray[Any], kind: Any = ctypes.c_uint8) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(kind))


def buffer_sizes(kind: str, log_text: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for device, mebibytes in re.findall(rf"(\S+) {kind} buffer size = +([\d.]+) MiB", log_text):
        sizes[device] += max(int(float(mebibytes) * 2**20), 1)
    return sizes
