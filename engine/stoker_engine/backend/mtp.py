"""Runs a model's multi-token prediction (MTP) head, which is one extra layer with its own KV cache.

The head reads a token together with the hidden state from which that token was sampled. It gives
the logits of the token after, and a hidden state of its own with which to go on.
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import llama_cpp as native
from numpy.typing import NDArray

from stoker_engine.backend.context import Logits, compute_batch, context_params, create_context
from stoker_engine.backend.fitting import MIN_BATCH, ContextShape
from stoker_engine.backend.gguf_header import read_string, read_tensor_sizes
from stoker_engine.backend.thread_pool import ThreadPool
from stoker_engine.backend.weights import Weights

HiddenState = NDArray[np.float32]

# llama.cpp has no query for these, and aborts the process on the head of any other architecture.
_DEFAULT_ARCHITECTURES = {"qwen35", "qwen35moe"}
_ARCHITECTURES = _DEFAULT_ARCHITECTURES | {
    *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe"),
    *("glm5-next", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen3next", "qwen4exp"),
    *("step35", "xing4_0"),
}
_MAX_CELLS, _MAX_SLOTS = 16_384, 32


class MtpEntry(NamedTuple):
    """One slot's part of a batch: tokens from `position` on, each with the state before it."""

    slot: int
    position: int
    tokens: list[int]
    states: list[HiddenState]

    def part(self, start: int, count: int) -> "MtpEntry":
        span = slice(start, start + count)
        return MtpEntry(self.slot, self.position + start, self.tokens[span], self.states[span])


def has_mtp_head(paths: Sequence[Path], *, by_default: bool = False) -> bool:
    """Whether the files hold a head that llama.cpp can run, or one that is used without asking."""
    known = _DEFAULT_ARCHITECTURES if by_default else _ARCHITECTURES
    return read_string(paths[0], "general.architecture") in known and any(
        name.endswith(".nextn.eh_proj.weight") for name in read_tensor_sizes(paths)
    )


def mtp_params(weights: Weights, shape: ContextShape) -> Any:
    """The parameters of the head's context, given the shape of the model's."""
    own = ContextShape(min(shape.cells, _MAX_CELLS), min(shape.slots, _MAX_SLOTS), MIN_BATCH)
    params = context_params(weights, own)
    params.ctx_type, params.kv_unified = native.LLAMA_CONTEXT_TYPE_MTP, True
    return params


class MtpContext:
    """A `llama_context` that computes only the first MTP head."""

    def __init__(self, weights: Weights, shape: ContextShape, threads: int) -> None:
        params = mtp_params(weights, shape)
        params.n_threads = params.n_threads_batch = threads
        self._handle = handle = create_context(weights, params)[0]
        native.llama_set_embeddings_nextn(handle, True, True)
        memory, batch = native.llama_get_memory(handle), native.llama_batch_ext_init(handle)
        assert memory is not None
        assert batch is not None
        self._memory, self._batch = memory, batch
        self._thread_pool = ThreadPool(handle, threads)
        self._vocabulary_size = weights.vocabulary.size
        self.width: int = native.llama_model_n_embd_out(weights.handle)
        self.slots, self.cells = params.n_seq_max, native.llama_n_ctx(handle)
        self.max_batch = native.llama_n_batch(handle)

    def read(self, entries: Sequence[MtpEntry]) -> None:
        """Add the entries to the KV cache, and compute no outputs."""
        self._compute(entries, outputs=False)

    def decode(self, entries: Sequence[MtpEntry]) -> list[tuple[Logits, HiddenState]]:
        """Return each entry's last logits, which the next call overwrites, and its last state."""
        # llama.cpp returns the wrong tokens' states unless every token of a batch is an output.
        self.read([each.part(0, len(each.tokens) - 1) for each in entries])
        self._compute([each.part(len(each.tokens) - 1, 1) for each in entries], outputs=True)
        handle, view = self._handle, np.ctypeslib.as_array
        return [
            (
                view(native.llama_get_logits_ith(handle, index), (self._vocabulary_size,)),
                view(native.llama_get_embeddings_nextn_ith(handle, index), (self.width,)).copy(),
            )
            for index in range(len(entries))
        ]

    def _compute(self, entries: Sequence[MtpEntry], *, outputs: bool) -> None:
        batch, position = self._batch, native.llama_pos()
        position_pointer: Any = ctypes.byref(position)
        native.llama_batch_ext_clear(batch)
        for slot, start, tokens, states in entries:
            for position.value, token in enumerate(tokens, start):
                data = states[position.value - start].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                index = native.llama_batch_ext_add_token(batch, slot, token)
                native.llama_batch_ext_set_pos(batch, index, position_pointer)
                native.llama_batch_ext_set_embd_state(
                    batch, index, native.llama_embd(data, 1, self.width)
                )
                native.llama_batch_ext_set_output_logits(batch, index, outputs)
        if any(each.tokens for each in entries):
            compute_batch(self._handle, batch)

    def truncate(self, slot: int, position: int) -> None:
        native.llama_memory_seq_rm(self._memory, slot, position, -1)

    def use_threads(self, count: int) -> None:
        native.llama_set_n_threads(self._handle, count, count)

    def close(self) -> None:
        native.llama_batch_ext_free(self._batch)
        native.llama_free(self._handle)
        self._thread_pool.close()
