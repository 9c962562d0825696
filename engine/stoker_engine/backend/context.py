"""A llama.cpp context: the sequences' memory, and the step that advances them.

One thread uses it at a time: the loader, and then the decode thread.
"""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as native
from numpy.typing import NDArray

from stoker_engine.backend.native_log import transcript
from stoker_engine.backend.weights import Weights
from stoker_protocol.errors import InternalError, ModelLoadError

Logits = NDArray[np.float32]
Feed = tuple[int, int, list[int], int]
"""A slot, the position of the first token, the tokens, and how many of the last need logits."""

MAX_BATCH = 512
_ABORTED = 2
_LIBC = ctypes.CDLL("msvcrt" if os.name == "nt" else None)


class Context:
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
        # A recurrent state that is left half updated cannot be repaired.
        self.interruptible = not weights.gpu_layers and not weights.recurrent
        self._interrupted = ctypes.create_string_buffer(2)
        if self.interruptible:
            # llama.cpp asks after each of a step's thousand operations, where a Python callback
            # would wait for the GIL. `strlen` is a C function that tells whether a flag is set.
            params.abort_callback = ctypes.cast(_LIBC.strlen, native.ggml_abort_callback)
            params.abort_callback_data = ctypes.addressof(self._interrupted)
        with transcript() as heard:
            handle = native.llama_init_from_model(weights.handle, params)
        if not handle:
            raise ModelLoadError(f"Cannot make a context of {cells} tokens: {heard.reason}")
        memory = native.llama_get_memory(handle)
        if not memory:
            native.llama_free(handle)
            raise ModelLoadError("This is an embedding model, which cannot generate text")
        batch = native.llama_batch_ext_init(handle)
        assert batch is not None
        self._handle, self._memory, self._batch, self._weights = handle, memory, batch, weights
        self._row = ctypes.c_float * weights.vocabulary.size

        self.cell_bytes = _buffer_sizes("KV", heard.text)
        self.state_bytes = _buffer_sizes("RS", heard.text)
        self.slots, self.threads = slots, threads
        self.max_batch = native.llama_n_batch(handle)
        # A purely recurrent model keeps nothing per token, so it never runs out of cells.
        self.cells = native.llama_n_ctx(handle) if self.cell_bytes else 2**62
        self.rewinds = not weights.recurrent and not weights.window
        self.undoes_a_step = not weights.recurrent
        self.version = f"{llama_cpp.__version__} {native.llama_version().decode()}"

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]] | None:
        """Run one batch. The logits are llama.cpp's own buffer, good until the next call.

        If it is interrupted, this returns None and the slots are as they were.
        """
        batch, position = self._batch, native.llama_pos()
        position_at = ctypes.byref(position)
        native.llama_batch_ext_clear(batch)
        outputs = []
        for slot, start, tokens, wanted in feeds:
            for position.value, token in enumerate(tokens, start):
                index = native.llama_batch_ext_add_token(batch, slot, token)
                if index < 0:
                    raise InternalError(f"llama.cpp refused a token for the batch (code {index})")
                native.llama_batch_ext_set_pos(batch, index, position_at)
            outputs.append(range(index + 1 - wanted, index + 1))
            for each in outputs[-1]:
                native.llama_batch_ext_set_output_logits(batch, each, True)
        with transcript() as heard:
            code = native.llama_process(self._handle, native.LLAMA_PROCESS_TYPE_DECODE, batch)
        if code == _ABORTED:
            for slot, start, *_ in feeds:
                self.cut(slot, start)
            return None
        if code:
            raise InternalError(f"llama.cpp could not decode (code {code}): {heard.reason}")
        # A GPU returns before it has finished, and the caller times its steps.
        native.llama_synchronize(self._handle)
        return [[self._logits(index) for index in indexes] for indexes in outputs]

    def use_threads(self, count: int) -> None:
        if count != self.threads:
            native.llama_set_n_threads(self._handle, count, count)
            self.threads = count

    def set_interrupted(self, value: bool) -> None:
        """Any thread may call this. While it is set, `decode` stops as soon as it can."""
        self._interrupted[0] = b"!" if value else b"\0"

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

    def cut(self, slot: int, length: int) -> bool:
        return bool(native.llama_memory_seq_rm(self._memory, slot, length, -1))

    def state_size(self, slot: int) -> int:
        return int(native.llama_state_seq_get_size(self._handle, slot))

    def save(self, slot: int) -> NDArray[np.uint8]:
        state = np.empty(self.state_size(slot), np.uint8)
        size = native.llama_state_seq_get_data(self._handle, _address(state), len(state), slot)
        return state[:size]

    def restore(self, slot: int, state: NDArray[np.uint8]) -> bool:
        size = native.llama_state_seq_set_data(self._handle, _address(state), len(state), slot)
        return bool(size == len(state))

    def close(self) -> None:
        native.llama_batch_ext_free(self._batch)
        native.llama_free(self._handle)


def _address(data: NDArray[np.uint8]) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _buffer_sizes(kind: str, log_text: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for device, mebibytes in re.findall(rf"(\S+) {kind} buffer size = +([\d.]+) MiB", log_text):
        sizes[device] += max(int(float(mebibytes) * 2**20), 1)
    return sizes
