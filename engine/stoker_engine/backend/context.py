"""Wraps a llama.cpp context: the KV cache, and the decode call that advances its sequences.

One thread uses a context at a time: first the thread that loads the model, then the decode thread.
A slot is a llama.cpp sequence id, and a cell holds one token's keys and values.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as native
from numpy.typing import NDArray

from stoker_engine.backend.fitting import ContextShape
from stoker_engine.backend.interruption import AbortSignal
from stoker_engine.backend.native_log import capture_log
from stoker_engine.backend.thread_pool import ThreadPool
from stoker_engine.backend.weights import Weights
from stoker_protocol.errors import InternalError, ModelLoadError


class Patches(NamedTuple):
    """The embeddings of part of an image, which the model reads in place of tokens."""

    rows: NDArray[np.float32]
    offsets: NDArray[np.int32]
    """Each row's M-RoPE position (t, y, x, z), relative to the entry's. Most models use only t."""
    causal: bool


Logits = NDArray[np.float32]


class BatchEntry(NamedTuple):
    """The tokens that one slot contributes to a batch, and the position of the first."""

    slot: int
    position: int
    tokens: list[int]
    outputs: int
    """How many of the last tokens need logits."""
    patches: Patches | None = None
    """The embeddings that replace the tokens, if those are image placeholders."""


_MIN_OUTPUTS = 32  # Draft tokens need rows of logits too, however few the slots are.
_WINDOW_ONLY = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_ABORTED = 2
_ATTENTION_TILE_TOKENS = 64
_MAX_MIXED_BATCH_CELLS = 1024
_NO_ABORT_CALLBACK: Any = (native.ggml_abort_callback(), None)


def _holding_gil(function: Any) -> Any:
    """Wrap a quick native function so that a call keeps the GIL.

    A step makes several such calls for each token. Each release of the GIL would let a busy thread
    take it for a whole switch interval, while the model waits.
    """
    address = ctypes.cast(function, ctypes.c_void_p).value
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes)(address or 0)


_clear_batch = _holding_gil(native.llama_batch_ext_clear)
_add_token = _holding_gil(native.llama_batch_ext_add_token)
_set_position = _holding_gil(native.llama_batch_ext_set_pos)
_request_logits = _holding_gil(native.llama_batch_ext_set_output_logits)
_get_logits = _holding_gil(native.llama_get_logits_ith)


def context_params(weights: Weights, shape: ContextShape, *, embeds: bool = False) -> Any:
    """The parameters that determine a context's memory, for measuring it and for creating it."""
    params = native.llama_context_default_params()
    params.n_ctx, params.n_seq_max = shape.cells, shape.slots
    params.n_batch = params.n_ubatch = shape.batch
    params.kv_unified = True  # A shared prefix is then stored once.
    if embeds:
        params.embeddings, params.n_batch = True, shape.cells  # llama.cpp splits a long input.
        if weights.reranks:  # Most rerankers' files do not set this.
            params.pooling_type = native.LLAMA_POOLING_TYPE_RANK
        return params
    params.n_outputs_max = max(shape.slots, _MIN_OUTPUTS)
    # Without `swa_full`, sliding-window layers keep only one window for each slot. llama.cpp
    # reports no window for DeepSeek V4, so that model's window cache has the full size.
    params.swa_full = not weights.sliding_window
    cache_type, flash = _cache_type(weights), weights.options.flash_attention
    params.type_k = params.type_v = getattr(native, f"GGML_TYPE_{cache_type.upper()}")
    if flash is not None or cache_type == "f32":
        mode = "ENABLED" if flash else "DISABLED"
        params.flash_attn_type = getattr(native, f"LLAMA_FLASH_ATTN_TYPE_{mode}")
    return params


def _cache_type(weights: Weights) -> str:
    """Float32 weights are chosen for results that do not vary with the batch's shape.

    So they get a float32 KV cache, and no flash attention, which rounds to float16.
    """
    exact = weights.is_float32 and not weights.options.flash_attention
    return weights.options.kv_cache_type or ("f32" if exact else "f16")


def create_context(weights: Weights, params: Any) -> tuple[native.llama_context_p, str]:
    """Return a new `llama_context`, and what llama.cpp logged about it."""
    with capture_log() as captured:
        handle = native.llama_init_from_model(weights.handle, params)
    if not handle:
        message = f"Cannot make a context of {params.n_ctx} tokens: {captured.reason}"
        raise ModelLoadError(message, **captured.details)
    weights.adapters.apply(handle)
    return handle, captured.text


class LlamaContext:
    """A `llama_context` whose slots share one unified KV cache."""

    def __init__(self, weights: Weights, shape: ContextShape, threads: int) -> None:
        params = context_params(weights, shape)
        params.n_threads = params.n_threads_batch = threads
        handle, log_text = create_context(weights, params)
        memory = native.llama_get_memory(handle)
        if not memory:
            native.llama_free(handle)
            raise ModelLoadError(
                "This model has no memory of a sequence, so it cannot generate text"
            )
        batch = native.llama_batch_ext_init(handle)
        assert batch is not None
        self._handle, self._memory, self._batch, self._weights = handle, memory, batch, weights
        self._thread_pool = ThreadPool(handle, threads)
        self._logits_array_type = ctypes.c_float * weights.vocabulary.size
        self._abort: AbortSignal | None = None
        self._on_hidden_states: Callable[[BatchEntry, Logits], object] | None = None

        self.slots, self.threads, self.cache_type = shape.slots, threads, _cache_type(weights)
        self.max_batch, self.max_outputs = native.llama_n_batch(handle), params.n_outputs_max
        # A purely recurrent model keeps nothing per token, so it never runs out of cells.
        self.cells = native.llama_n_ctx(handle) if "KV buffer size" in log_text else 2**62
        window_cache = re.search(r"creating +SWA KV cache, size = (\d+)", log_text)
        self._has_small_window_cache = bool(window_cache and int(window_cache[1]) < self.cells)
        self.on_cpu = not weights.gpu_layers
        # An abort would leave a recurrent state partly updated, which cannot be undone.
        self.interruptible = self.on_cpu and not weights.recurrent
        self.can_truncate = not weights.recurrent and not weights.sliding_window
        # DeepSeek V4, whose window only the log shows, aborts the process on a partial copy.
        self.saves_ranges = self.can_truncate and not window_cache
        self.can_roll_back = not weights.recurrent
        # With a sliding window, a second batch could overwrite cells that a rollback would need.
        self._splits_batches = self.on_cpu and self.can_truncate
        self.version = f"{llama_cpp.__version__} {native.llama_version().decode()}"

    def decode(
        self, entries: Sequence[BatchEntry], abort: AbortSignal | None = None
    ) -> list[list[Logits]] | None:
        """Run one step, and return the logits that each entry asked for.

        The logits are views of llama.cpp's buffer, which the next call overwrites. If `abort` is
        set before the step ends, the slots are rolled back and the result is None.
        """
        if abort is not self._abort:
            callback = (abort.callback, abort.data) if abort else _NO_ABORT_CALLBACK
            native.llama_set_abort_callback(self._handle, *callback)
            self._abort = abort
        for entry in entries:
            if entry.patches:
                self._decode_patches(entry.slot, entry.position, entry.patches)
        outputs: dict[int, list[Logits]] = {}
        for batch in _split_batch(entries) if self._splits_batches else [entries]:
            # This batch overwrites the logits of the previous one.
            outputs = {slot: [each.copy() for each in rows] for slot, rows in outputs.items()}
            if (batch_outputs := self._decode_tokens(batch)) is None:
                for entry in entries:
                    self.truncate(entry.slot, entry.position)
                return None
            outputs |= batch_outputs
        return [outputs[entry.slot] for entry in entries]

    def _decode_tokens(self, entries: Sequence[BatchEntry]) -> dict[int, list[Logits]] | None:
        batch, position = self._batch, native.llama_pos()
        position_pointer = ctypes.byref(position)
        _clear_batch(batch)
        outputs, index = {}, -1
        for slot, start, tokens, output_count, patches in entries:
            for position.value, token in enumerate(() if patches else tokens, start):
                index = _checked_index(_add_token(batch, slot, token))
                _set_position(batch, index, position_pointer)
            outputs[slot] = range(index + 1 - output_count, index + 1)
            for each in outputs[slot]:
                _request_logits(batch, each, True)
        if index >= 0 and not compute_batch(self._handle, batch, self._abort):
            return None
        if self._on_hidden_states:
            self._report_hidden_states(entries, self._on_hidden_states)
        return {slot: [*map(self._logits, indexes)] for slot, indexes in outputs.items()}

    def _decode_patches(self, slot: int, position: int, patches: Patches) -> None:
        """Decode image embeddings in their own batches: not all models can mix them with tokens."""
        rows, batch = patches.rows, self._batch
        positions = patches.offsets + np.array([position, position, position, 0], np.int32)
        # A non-causal image is never split, and llama.cpp aborts the process on too large a batch.
        if len(rows) > self.max_batch:
            raise InternalError(f"An image's {len(rows)} tokens do not fit in one batch")
        native.llama_batch_ext_clear(batch)
        for row, row_position in zip(rows, positions, strict=True):
            embedding = native.llama_embd(_pointer(row, ctypes.c_float), 1, len(row))
            index = _checked_index(native.llama_batch_ext_add_embd(batch, slot, embedding))
            native.llama_batch_ext_set_pos(batch, index, _pointer(row_position, ctypes.c_int32))
        native.llama_set_causal_attn(self._handle, patches.causal)
        try:
            # An image's rows can share one position, so they cannot be rolled back by position.
            # The error makes the caller free the slot.
            if not compute_batch(self._handle, batch, self._abort):
                raise InternalError("llama.cpp was aborted while it read an image")
        finally:
            native.llama_set_causal_attn(self._handle, True)

    def output_hidden_states(self, receive: Callable[[BatchEntry, Logits], object]) -> None:
        """After each batch, pass on a view of every text token's input for the MTP heads."""
        native.llama_set_embeddings_nextn(self._handle, True, False)
        self._on_hidden_states = receive

    def _report_hidden_states(
        self, entries: Sequence[BatchEntry], receive: Callable[[BatchEntry, Logits], object]
    ) -> None:
        width, start = native.llama_model_n_embd_out(self._weights.handle), 0
        for entry in (each for each in entries if not each.patches):
            first = native.llama_get_embeddings_nextn_ith(self._handle, start)
            receive(entry, np.ctypeslib.as_array(first, (len(entry.tokens), width)))
            start += len(entry.tokens)

    def use_threads(self, count: int) -> None:
        if count != self.threads:
            native.llama_set_n_threads(self._handle, count, count)
            self.threads = count

    def _logits(self, index: int) -> Logits:
        first = _get_logits(self._handle, index)
        row = self._logits_array_type.from_address(ctypes.addressof(first.contents))
        return np.frombuffer(row, np.float32)

    def shortest_prefix(self, slot: int, length: int) -> int:
        """The shortest length to which a slot of `length` tokens can safely be truncated."""
        if self._weights.recurrent:
            return length
        # llama.cpp reuses the cells that have left the sliding window. It still allows a truncation
        # that needs those cells, and then computes wrong logits.
        oldest = native.llama_memory_seq_pos_min(self._memory, slot)
        if oldest < 0:  # With chunked attention, a slot at the end of a chunk can lose every cell.
            return length
        return min(oldest + self._weights.sliding_window, length) if oldest else 0

    def shortest_saved_prefix(self, length: int) -> int:
        """Like `shortest_prefix`, for a saved state. That has only the last sliding window."""
        weights = self._weights
        return length if weights.recurrent or 0 < weights.sliding_window < length else 0

    def copy(self, source: int, target: int, position: int | None) -> bool:
        """Copy a slot into an empty one, up to `position` if that is given.

        Returns false, with the target still empty, if this model cannot.
        """
        native.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        copied = position is None or self.truncate(target, position)
        if copied and self._has_small_window_cache:
            # llama.cpp never reuses a shared cell, even once it has left every window. The window
            # cache has room for just one window a slot, so the copy gets its own cells there.
            copied = self.restore(target, self.save(target, _WINDOW_ONLY), _WINDOW_ONLY)
        if not copied:
            self.truncate(target, 0)
        return copied

    def truncate(self, slot: int, position: int) -> bool:
        """Remove a slot's tokens from `position` on. Returns false if this model cannot."""
        return bool(native.llama_memory_seq_rm(self._memory, slot, position, -1))

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(native.llama_state_seq_get_size_ext(self._handle, slot, flags))

    def save(self, slot: int, flags: int = 0) -> NDArray[np.uint8]:
        state = np.empty(self.state_size(slot, flags), np.uint8)
        data = (_pointer(state), len(state))
        return state[: native.llama_state_seq_get_data_ext(self._handle, *data, slot, flags)]

    def restore(self, slot: int, state: NDArray[np.uint8], flags: int = 0) -> bool:
        data = (_pointer(state), len(state))
        size = native.llama_state_seq_set_data_ext(self._handle, *data, slot, flags)
        return bool(size == len(state))

    def save_range(self, slot: int, spare: int, start: int, end: int) -> NDArray[np.uint8]:
        """Save some positions of a slot. The empty slot `spare` shares their cells meanwhile."""
        native.llama_memory_seq_cp(self._memory, slot, spare, start, end)
        state = self.save(spare)
        self.truncate(spare, 0)
        return state

    def restore_range(self, slot: int, spare: int, start: int, state: NDArray[np.uint8]) -> bool:
        """Replace a slot's positions from `start` on with a state from `save_range`."""
        if restored := self.truncate(slot, start) and self.restore(spare, state):
            native.llama_memory_seq_cp(self._memory, spare, slot, -1, -1)
        self.truncate(spare, 0)
        return restored

    def close(self) -> None:
        native.llama_batch_ext_free(self._batch)
        native.llama_free(self._handle)
        self._thread_pool.close()


def _split_batch(entries: Sequence[BatchEntry]) -> list[Sequence[BatchEntry]]:
    """Split a step into a prefill batch and a decode batch, where that is faster on a CPU.

    In a batch of decodes only, each token attends to its own sequence's cells. A mixed batch of at
    least one attention tile computes every token against the cells of all its sequences and then
    masks the result, which is slow when the decoding sequences are long.
    """
    decodes = [each for each in entries if len(each.tokens) == 1]
    prefills = [each for each in entries if len(each.tokens) > 1]
    tiled = sum(len(each.tokens) for each in entries) >= _ATTENTION_TILE_TOKENS
    costly = tiled and sum(each.position for each in decodes) > _MAX_MIXED_BATCH_CELLS
    return [prefills, decodes] if prefills and costly else [entries]


def compute_batch(context: Any, batch: Any, abort: AbortSignal | None = None) -> bool:
    """Compute a batch. Returns false if it was aborted."""
    # llama.cpp logs an abort as a failure to compute the graph.
    with capture_log(muted=lambda: bool(abort and abort.is_set())) as captured:
        code = native.llama_process(context, native.LLAMA_PROCESS_TYPE_DECODE, batch)
    if code not in (0, _ABORTED):
        raise InternalError(f"llama.cpp could not decode (code {code}): {captured.reason}")
    # A GPU computes asynchronously. Wait for it, because the caller times each step.
    native.llama_synchronize(context)
    return not code


def _checked_index(index: int) -> int:
    if index < 0:
        raise InternalError(f"llama.cpp refused a token for the batch (code {index})")
    return index


def _pointer(data: NDArray[Any], kind: Any = ctypes.c_uint8) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(kind))
