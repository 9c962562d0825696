"""The scripted worker's models: their facts, and embeddings and scores made from shared words."""

import base64
import math
import re
import struct
import zlib
from dataclasses import dataclass, field

from stoker.testing.script import Script
from stoker_protocol.embeddings import Embedding
from stoker_protocol.options import ChatOptions, ModelType
from stoker_protocol.rerank import RerankRequest, RerankResult
from stoker_protocol.results import (
    Capability,
    DeviceUse,
    LoadPlan,
    ModelDetails,
    ModelInfo,
    StoredModel,
)

EMBEDDING_SIZE = 384
DEFAULT_CONTEXT_SIZE, DEFAULT_SIZE = 32_768, 2**30
DEFAULT_CAPABILITIES: dict[ModelType, list[Capability]] = {
    "LLM": ["completion", "chat", "tools"],
    "VLM": ["completion", "chat", "tools", "vision"],
    "embedding": ["embeddings"],
    "reranker": ["rerank"],
}


@dataclass(kw_only=True)
class ScriptedModel:
    """A model that `add_model` declared, or one that a request has only named."""

    name: str
    declared_type: ModelType | None = None
    """Without this, the model is reported as an LLM but takes every kind of request."""
    capabilities: list[Capability] = field(default_factory=DEFAULT_CAPABILITIES["LLM"].copy)
    context_size: int = DEFAULT_CONTEXT_SIZE
    size: int = DEFAULT_SIZE
    quantizations: list[str] = field(default_factory=list)
    load_error: str | None = None
    download: Script = field(default_factory=lambda: Script(()))
    load: Script = field(default_factory=lambda: Script(()))
    stored: bool = True
    loaded: bool = False

    def context_size_for(self, options: ChatOptions | None) -> int:
        return (options and options.context_window_size) or self.context_size

    def info(self, name: str, options: ChatOptions | None = None) -> ModelInfo:
        return ModelInfo(
            model_id=name,
            digest=f"scripted:{self.name}",
            context_size=(context_size := self.context_size_for(options)),
            device="CPU",
            gpu_layers=0,
            warnings=[],
            model_type=self.declared_type or "LLM",
            memory_bytes=self.size,
            stored_id=self.name,
            plan=self._plan(context_size),
            capabilities=self.capabilities,
            details=self._details(),
        )

    def describe(self, *, in_list: bool = False) -> StoredModel:
        return StoredModel(
            id=self.name,
            size=self.size,
            stored=self.stored,
            download_size=0 if self.stored else self.size,
            vision="vision" in self.capabilities,
            fits=self.load_error is None,
            loaded=self.info(self.name) if self.loaded else None,
            plan=None if in_list or self.load_error else self._plan(self.context_size),
            load_error=self.load_error,
            model_type=self.declared_type or "LLM",
            capabilities=[] if in_list else self.capabilities,
            details=self._details(),
            quantizations=[] if in_list else self.quantizations,
        )

    def _plan(self, context_size: int) -> LoadPlan:
        return LoadPlan(context_size, 512, 1, 0, [DeviceUse("CPU", 1, self.size, 0, 0)])

    def _details(self) -> ModelDetails:
        return ModelDetails(
            "scripted", self.size, "Q8_0", self.size, self.context_size, EMBEDDING_SIZE
        )


def embed_text(index: int, text: str, dimensions: int, *, as_base64: bool) -> Embedding:
    """Hash the words into a unit vector, so that texts that share words are similar."""
    counts = [0] * dimensions
    for word in _words(text) or {""}:
        counts[zlib.crc32(word.encode()) % dimensions] += 1
    norm = math.hypot(*counts)
    packed = struct.pack(f"<{dimensions}f", *(each / norm for each in counts))
    if as_base64:
        return Embedding(index, base64.b64encode(packed).decode())
    return Embedding(index, [*struct.unpack(f"<{dimensions}f", packed)])


def rank_documents(request: RerankRequest) -> list[RerankResult]:
    """Score each document by the share of the query's words that it has."""
    query = _words(request.query)
    results = [
        RerankResult(index, len(query & _words(document)) / max(len(query), 1))
        for index, document in enumerate(request.documents)
    ]
    return sorted(results, key=lambda each: -each.relevance_score)[: request.top_n]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
