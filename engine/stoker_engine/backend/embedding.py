"""Wraps a llama.cpp context that computes embeddings or scores. One thread uses it at a time."""

import ctypes
from collections.abc import Callable

import numpy as np
from llama_cpp import llama_cpp as native
from numpy.typing import NDArray

from stoker_engine.backend.context import compute_batch, context_params, create_context
from stoker_engine.backend.fitting import ContextShape
from stoker_engine.backend.interruption import EvalCallback
from stoker_engine.backend.thread_pool import ThreadPool
from stoker_engine.backend.weights import Weights


class EmbeddingContext:
    """A `llama_context` that turns each token sequence into one pooled vector."""

    def __init__(self, weights: Weights, shape: ContextShape, threads: int) -> None:
        self._eval_callback = EvalCallback()
        params = context_params(weights, shape, embeds=True)
        params.n_threads = params.n_threads_batch = threads
        if not weights.gpu_layers:
            params.cb_eval = self._eval_callback.callback
        handle, _ = create_context(weights, params)
        self._thread_pool = ThreadPool(handle, threads)
        batch = native.llama_batch_ext_init(handle)
        assert batch is not None
        self._handle, self._batch, self._memory = handle, batch, native.llama_get_memory(handle)
        self._pooling = native.llama_pooling_type(handle)
        # Of a reranker's outputs, such as Qwen3's "yes" and "no", the first is the score.
        self.width = 1 if weights.reranks else native.llama_model_n_embd_out(weights.handle)
        self.slots = shape.slots

    def encode(
        self, sequences: list[list[int]], pause: Callable[[], object]
    ) -> NDArray[np.float32]:
        """Embed the sequences in one batch. On the CPU, `pause` is called every few operations."""
        batch, position = self._batch, native.llama_pos()
        native.llama_batch_ext_clear(batch)
        if self._memory:
            native.llama_memory_clear(self._memory, False)
        for sequence_id, tokens in enumerate(sequences):
            for position.value, token in enumerate(tokens):
                index = native.llama_batch_ext_add_token(batch, sequence_id, token)
                native.llama_batch_ext_set_pos(batch, index, ctypes.byref(position))
                native.llama_batch_ext_set_output_embd(batch, index, True)
        with self._eval_callback.pausing_with(pause):
            compute_batch(self._handle, batch)
        if self._pooling != native.LLAMA_POOLING_TYPE_NONE:
            pooled = (
                native.llama_get_embeddings_seq(self._handle, i) for i in range(len(sequences))
            )
            return np.array([np.ctypeslib.as_array(each, (self.width,)) for each in pooled])
        # A model that specifies no pooling type gets mean pooling.
        ends = np.cumsum([*map(len, sequences)])
        rows = np.ctypeslib.as_array(
            native.llama_get_embeddings(self._handle), (ends[-1], self.width)
        )
        return np.array([each.mean(axis=0) for each in np.split(rows, ends[:-1])])

    def close(self) -> None:
        native.llama_batch_ext_free(self._batch)
        native.llama_free(self._handle)
        self._thread_pool.close()
