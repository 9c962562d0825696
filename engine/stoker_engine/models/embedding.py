"""The embedding model, and its base class. Each request runs on its own thread."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from stoker_engine.backend.embedding import EmbeddingContext
from stoker_engine.backend.fitting import Fit
from stoker_engine.backend.weights import Weights
from stoker_engine.models.model import LoadedModel
from stoker_engine.runtime.compute_lock import ComputeLock
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.scheduling.sequence import RANKS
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
)
from stoker_protocol.options import Priority

# Attention is computed between all tokens of a batch. On a CPU, that cost soon outweighs the gain
# from batching.
_CPU_BATCH_TOKENS = 256
# Work of a lower priority takes one turn in eight, so that it never starves.
_SKIPPED_TURNS = 7
_FOREIGN_IDS_HINT = (
    ". Token ids must be this model's own, so send text if they are another tokenizer's."
    " LangChain's OpenAIEmbeddings sends tiktoken's unless `check_embedding_ctx_length=False`."
)


class PoolingModel(LoadedModel):
    """A loaded model that turns each whole token sequence into one vector."""

    def __init__(self, files: ModelFiles, weights: Weights, fit: Fit, threads: int | None) -> None:
        super().__init__(files, weights, fit, threads)
        size = self.context_size
        self._context = EmbeddingContext(weights, fit.shape, self._threads)
        self._resources.callback(self._context.close)
        self._batch_size = size if weights.gpu_layers else min(size, _CPU_BATCH_TOKENS)
        self._context_lock = ComputeLock()
        self._ranks: dict[object, int] = {}
        """The rank of each running request's priority. Each thread writes only its own."""

    def tokenize(self, text: str) -> list[int]:
        return self.vocabulary.encode(text, parse_special=False, add_special=True)

    def _compute(
        self,
        sequences: list[list[int]],
        priority: Priority | None,
        compute_lock: ComputeLock,
        report: ProgressCallback,
    ) -> Iterator[NDArray[np.float32]]:
        """Yield each sequence's vector. The computation takes turns with the decode loop."""
        total, done = sum(map(len, sequences)), 0
        rank, request = RANKS[priority or "normal"], object()

        def is_outranked() -> bool:
            return min(self._ranks.copy().values()) < rank

        def turns_to_skip() -> int:
            """A batch keeps the context until it ends, so it hurries if a higher priority waits."""
            return _SKIPPED_TURNS if priority == "background" and not is_outranked() else 0

        def pause() -> None:
            report("prefill", done, total)
            compute_lock.yield_if_contended(1 + turns_to_skip())

        self._ranks[request] = rank
        try:
            for batch in self._batches(sequences):
                report("prefill", done, total)
                # Concurrent requests of one priority alternate, one batch at a time.
                with self._context_lock:
                    self._context_lock.yield_turns(_SKIPPED_TURNS if is_outranked() else 0)
                    with compute_lock:
                        compute_lock.yield_turns(turns_to_skip())
                        # The request may have been cancelled while it waited.
                        report("prefill", done, total)
                        vectors = self._context.encode(batch, pause)
                if not np.isfinite(vectors).all():
                    message = "The model's output is not a number. Its file may be damaged."
                    raise InternalError(message)
                yield from vectors
                done += sum(map(len, batch))
        finally:
            del self._ranks[request]

    def _batches(self, sequences: list[list[int]]) -> Iterator[list[list[int]]]:
        batch: list[list[int]] = []
        for tokens in sequences:
            too_long = sum(map(len, batch)) + len(tokens) > self._batch_size
            if batch and (too_long or len(batch) == self._context.slots):
                yield batch
                batch = []
            batch.append(tokens)
        yield batch


class EmbeddingModel(PoolingModel):
    """A loaded model that turns texts into vectors."""

    type = "embedding"
    description = "an embedding model"

    def embed(
        self,
        request: EmbeddingRequest,
        name: str,
        size: int,
        compute_lock: ComputeLock,
        encoding: Encoding | None,
        report: ProgressCallback,
    ) -> CreateEmbeddingResponse:
        """Embed a request's inputs, each of at most `size` tokens.

        If the reply's `encoding` is given, the vectors are serialised here, off the event loop.
        """
        if (request.dimensions or 0) > (width := self._context.width):
            message = f"`dimensions` is {request.dimensions}, and this model's vectors have {width}"
            raise InvalidRequestError(message, param="dimensions", limit=width)
        sequences: list[list[int]] = []
        for index, item in enumerate(request.inputs):
            if index:  # Report, so that a cancel can take effect. The total is not known yet.
                report("prefill", 0, 0)
            sequences.append(self._input_tokens(index, item, size, request.truncate))
        total, data = sum(map(len, sequences)), list[Embedding]()
        for vector in self._compute(sequences, request.priority, compute_lock, report):
            value: Any = _format_vector(vector, request)
            value = Raw(encoding.encode(value)) if encoding else value
            data.append(Embedding(len(data), value))
        return CreateEmbeddingResponse(name, data, EmbeddingUsage(total, total))

    def _input_tokens(
        self, index: int, item: str | list[int], size: int, truncate: bool
    ) -> list[int]:
        param = f"input[{index}]"
        tokens = self.tokenize(item) if isinstance(item, str) and item else item
        if not tokens or isinstance(tokens, str):
            raise InvalidRequestError(f"`{param}` is empty", param=param, index=index)
        try:
            self.vocabulary.check_ids(tokens, param)
        except InvalidRequestError as error:
            raise InvalidRequestError(error.message + _FOREIGN_IDS_HINT, **error.details) from None
        if len(tokens) <= size:
            return tokens
        if truncate:  # Keep the end token, because the model pools at it or was trained with it.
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


def _format_vector(vector: NDArray[np.float32], request: EmbeddingRequest) -> list[float] | str:
    """Shorten a vector to the requested dimensions, normalise it, and encode it."""
    vector = vector[: request.dimensions]
    vector = (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
    if request.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    numbers: list[float] = vector.tolist()
    return numbers
