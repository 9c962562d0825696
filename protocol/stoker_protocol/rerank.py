"""Reranking, which scores documents by their relevance to a query: the request and the response."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker_protocol.completions import ResponseStruct
from stoker_protocol.embeddings import MAX_INPUTS, EmbeddingUsage
from stoker_protocol.options import Name, Positive, Priority


class RerankRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The body of a rerank request."""

    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]
    model: Name | None = None
    top_n: Positive | None = None
    normalize: bool = False
    """Whether to map the scores to the range from 0 to 1."""
    truncate: bool = False
    max_tokens_per_doc: Positive | None = None
    """Truncates each document to this length, and implies `truncate`."""
    priority: Priority | None = None


class RerankResult(ResponseStruct):
    """The score of one document."""

    index: int
    relevance_score: float
    truncated: bool = False


class RerankResponse(ResponseStruct):
    """The response to a rerank request."""

    model: str
    results: list[RerankResult]
    """The most relevant document comes first."""
    usage: EmbeddingUsage
