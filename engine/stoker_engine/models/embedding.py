"""A loaded model that makes embeddings. A request runs on a thread of its own."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from stoker_engine.backend.embedding import MAX_SEQUENCES, EmbeddingContext
from stoker_engine.backend.weights import Weights
from stoker_engine.models.model import LoadedModel
from stoker_engine.runtime.compute_lock import ComputeLock
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store.files import ModelFiles
from stoker_protocol.codec import Encoding
from stoker_protocol.embeddings import (
    CreateEmbeddingResponse,
    Embedding,
    EmbeddingRequest,
    EmbeddingUsage,
)
from stoker_protocol.errors import (
    ContextWindowSizeExceededError,
    InternalError,
    InvalidRequestError,
    ModelLoadError,
)

_DEFAULT_CONTEXT = 8192
# Attention is computed between all of a batch's tokens, and on a CPU that soon outweighs batching.
_TOKENS_IN_A_BATCH_ON_A_CPU = 256
_FOREIGN_IDS = (
    ". Token ids must be this model's own, so send text if they are another tokenizer's."
    " LangChain's OpenAIEmbeddings sends tiktoken's unless `check_embedding_ctx_length=False`."
)


class EmbeddingModel(LoadedModel):
    def __init__(self, files: ModelFiles, weights: Weights, threads: int | None) -> None:
        super().__init__(files, weights, threads)
        self.type = "embedding"
        self._natural_size = min(self._natural_size, _DEFAULT_CONTEXT)
        self.context_size = size = weights.options.context_window_size or self._natural_size
        if size > weights.trained_context > 0:  # llama.cpp aborts at a position that it lacks.
            message = f"This model has only {weights.trained_context} positions, and not {size}"
            raise ModelLoadError(message, wanted=size, limit=weights.trained_context)
        self._encoder = EmbeddingContext(weights, size, self._threads)
        self._parts.callback(self._encoder.close)
        self._batch_size = size if weights.gpu_layers else min(size, _TOKENS_IN_A_BATCH_ON_A_CPU)
        self._encoding = ComputeLock()
        self.memory_bytes += self._encoder.cache_bytes

    def embed(
        self,
        request: EmbeddingRequest,
        name: str,
        size: int,
        cores: ComputeLock,
        encoding: Encoding | None,
        report: ProgressCallback,
    ) -> CreateEmbeddingResponse:
        """With the reply's `encoding`, vectors are encoded here, and not on the event loop."""
        if (request.dimensions or 0) > (width := self._encoder.width):
            message = f"`dimensions` is {request.dimensions}, and this model's vectors have {width}"
            raise InvalidRequestError(message, param="dimensions", limit=width)
        sequences: list[list[int]] = []
        for index, given in enumerate(request.inputs):
            if index:  # A cancel takes effect at a report. The total is not known yet.
                report("prefill", 0, 0)
            sequences.append(self._tokens(index, given, size, request.truncate))
        total, done, data = sum(map(len, sequences)), 0, list[Embedding]()

        def pause() -> None:
            report("prefill", done, total)
            cores.yield_if_contended()

        for batch in self._batches(sequences):
            report("prefill", done, total)
            with self._encoding, cores:  # Requests take turns by the batch.
                report("prefill", done, total)  # It may have been cancelled as it waited.
                vectors = self._encoder.encode(batch, pause)
            for vector in vectors:
                value: Any = _finished(vector, request)
                value = Raw(encoding.encode(value)) if encoding else value
                data.append(Embedding(len(data), value))
            done += sum(map(len, batch))
        return CreateEmbeddingResponse(name, data, EmbeddingUsage(total, total))

    def tokenize(self, text: str) -> list[int]:
        return self.vocabulary.encode(text, parse_special=False, add_special=True)

    def _tokens(self, index: int, given: str | list[int], size: int, truncate: bool) -> list[int]:
        param = f"input[{index}]"
        tokens = self.tokenize(given) if isinstance(given, str) and given else given
        if not tokens or isinstance(tokens, str):
            raise InvalidRequestError(f"`{param}` is empty", param=param, index=index)
        try:
            self.vocabulary.check_ids(tokens, param)
        except InvalidRequestError as error:
            raise InvalidRequestError(error.message + _FOREIGN_IDS, **error.details) from None
        if len(tokens) <= size:
            return tokens
        if truncate:  # The model pools at, or was trained with, the marker that ends a text.
            ending = tokens[-1:] if tokens[-1] in self.vocabulary.special_ids else []
            return tokens[: size - len(ending)] + ending
        raise ContextWindowSizeExceededError(
            f"`{param}` is {len(tokens)} tokens, and the model takes {size}. Shorten it, or set"
            " `truncate`.",
            param=param,
            index=index,
            prompt_tokens=len(tokens),
            limit=size,
        )

    def _batches(self, sequences: list[list[int]]) -> Iterator[list[list[int]]]:
        batch: list[list[int]] = []
        for tokens in sequences:
            too_long = sum(map(len, batch)) + len(tokens) > self._batch_size
            if batch and (too_long or len(batch) == MAX_SEQUENCES):
                yield batch
                batch = []
            batch.append(tokens)
        yield batch


def _finished(vector: NDArray[np.float32], request: EmbeddingRequest) -> list[float] | str:
    vector = vector[: request.dimensions]
    if not np.isfinite(length := np.linalg.norm(vector)):
        raise InternalError("The model's output is not a number. Its file may be damaged.")
    vector = (vector / (length or 1)).astype("<f4")
    if request.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    numbers: list[float] = vector.tolist()
    return numbers
