"""The model that scores documents against a query. Each request runs on its own thread."""

import math

from stoker_engine.backend.fitting import Fit
from stoker_engine.backend.weights import Weights
from stoker_engine.models.embedding import PoolingModel
from stoker_engine.prompt.pairs import PairBuilder
from stoker_engine.runtime.compute_lock import ComputeLock
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.scheduling.prefix_cache import common_prefix
from stoker_engine.store.files import ModelFiles
from stoker_protocol.embeddings import EmbeddingUsage
from stoker_protocol.errors import ContextWindowSizeExceededError
from stoker_protocol.options import ChatOptions
from stoker_protocol.rerank import RerankRequest, RerankResponse, RerankResult
from stoker_protocol.results import Capability


class RerankerModel(PoolingModel):
    """A loaded cross-encoder, which reads a query and a document together and gives one score."""

    type = "reranker"
    description = "a reranker"

    def __init__(self, files: ModelFiles, weights: Weights, fit: Fit, threads: int | None) -> None:
        super().__init__(files, weights, fit, threads)
        self._pairs = PairBuilder(self.vocabulary, weights.rerank_template, weights.document_offset)

    def capabilities(self, options: ChatOptions) -> list[Capability]:
        return ["rerank"]

    def rerank(
        self,
        request: RerankRequest,
        name: str,
        size: int,
        compute_lock: ComputeLock,
        report: ProgressCallback,
    ) -> RerankResponse:
        """Score a request's documents. Each, together with the query, has at most `size` tokens."""
        sequences, truncated = self._tokenize_pairs(request, size, report)
        outputs = self._compute(sequences, request.priority, compute_lock, report)
        scores = [float(each[0]) for each in outputs]
        best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        if request.normalize and not self._weights.scores_are_probabilities:
            scores = [(1 + math.tanh(each / 2)) / 2 for each in scores]  # The logistic function.
        results = [RerankResult(i, scores[i], i in truncated) for i in best_first[: request.top_n]]
        total = sum(map(len, sequences))
        return RerankResponse(name, results, EmbeddingUsage(total, total))

    def _tokenize_pairs(
        self, request: RerankRequest, size: int, report: ProgressCallback
    ) -> tuple[list[list[int]], set[int]]:
        """Return each pair's tokens, and the indexes of the documents that were truncated."""
        encode = self._pairs.for_query(request.query)
        if len(without_document := encode("")) >= size:
            raise ContextWindowSizeExceededError(
                f"`query` is {len(without_document)} tokens, and the model takes {size} for it and"
                " a document together",
                param="query",
                prompt_tokens=len(without_document),
                limit=size,
            )
        limit = min(size, len(without_document) + (request.max_tokens_per_doc or size))
        sequences, truncated = [], set()
        for index, document in enumerate(request.documents):
            if index:  # Report, so that a cancel can take effect. The total is not known yet.
                report("prefill", 0, 0)
            if len(tokens := encode(document)) > limit:
                if not (request.truncate or request.max_tokens_per_doc):
                    raise _too_long_error(index, len(tokens), size)
                # Keep what follows the document: an end token, or the rest of the template.
                tail = common_prefix(tokens[::-1], without_document[::-1])
                del tokens[limit - tail : len(tokens) - tail]
                truncated.add(index)
            sequences.append(tokens)
        return sequences, truncated


def _too_long_error(index: int, length: int, size: int) -> ContextWindowSizeExceededError:
    return ContextWindowSizeExceededError(
        f"The query and `documents[{index}]` are {length} tokens, and the model takes {size}."
        " Shorten the document, or set `truncate`.",
        param=f"documents[{index}]",
        index=index,
        prompt_tokens=length,
        limit=size,
    )
