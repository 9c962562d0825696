"""Reads a model's kind and details from its header.

llama.cpp can abort the process on a model that it misreads, and this cannot. It is therefore safe
for listing every stored model.
"""

import re
from collections import Counter
from collections.abc import Sequence
from ctypes import c_char_p, c_int
from pathlib import Path
from typing import NamedTuple

from llama_cpp import llama_cpp as native

from stoker_engine.backend.devices import call_ggml
from stoker_engine.backend.gguf_header import read_header, read_tensor_sizes
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.results import ModelDetails

_FTYPE_NAMES: dict[object, str] = {
    value: found[1]
    for name, value in vars(native).items()
    if (found := re.fullmatch("LLAMA_FTYPE_(?:ALL|MOSTLY)_(.+)", name))
}
_CLASSIFIER_TENSORS = ("cls.weight", "cls.output.weight")
# Embedding models of these architectures have one of those tensors too, as a projection or as a
# leftover from pretraining.
_TENSOR_IN_EMBEDDERS = {
    "modern-bert": "cls.weight",
    "neo-bert": "cls.weight",
    "qwen35": "cls.output.weight",
}


class ModelSummary(NamedTuple):
    """What a model's header says of it."""

    details: ModelDetails
    embeds: bool
    """Whether the model gives one vector for each input. A reranker's is its score."""
    reranks: bool


def read_summary(paths: Sequence[Path]) -> ModelSummary:
    values = read_header(paths[0]).values
    architecture = str(values.get("general.architecture") or "")

    def number(key: str, default: int = 0) -> int:
        value = values.get(f"{architecture}.{key}")
        return value if isinstance(value, int) else default

    parameters = sum((read_header(path).parameters_by_type for path in paths), Counter[int]())
    details = ModelDetails(
        architecture,
        parameters.total(),
        _FTYPE_NAMES.get(values.get("general.file_type")) or _commonest_type(parameters),
        sum(read_tensor_sizes(paths).values()),
        number("context_length"),
        number("embedding_length_out") or number("embedding_length"),
    )
    pooling, labels = number("pooling_type"), number("classifier.output_labels")
    embeds = bool(pooling) or not number("attention.causal", True)
    reranks = bool(labels or embeds) and _is_reranker(paths, architecture, pooling, labels)
    return ModelSummary(details, embeds or reranks, reranks)


def _commonest_type(parameters: Counter[int]) -> str:
    for kind, _ in parameters.most_common(1):
        return str(call_ggml("ggml_type_name", c_char_p, c_int(kind)).decode().upper())
    return "unknown"


def _is_reranker(paths: Sequence[Path], architecture: str, pooling: int, labels: int) -> bool:
    """Whether the model gives a relevance score. Raise if it is any other classifier.

    Converters mark these in different ways, and most leave the pooling type unset.
    """
    ranks = pooling == native.LLAMA_POOLING_TYPE_RANK
    tensors = read_tensor_sizes(paths).keys() & _CLASSIFIER_TENSORS
    if not (labels or ranks):
        tensors -= {_TENSOR_IN_EMBEDDERS.get(architecture)}
    # An embedding model may have a dummy label.
    if not (ranks or tensors or (labels and not pooling)):
        return False
    output_tensor = "cls.weight" if architecture == "jina-bert-v2" else "cls.output.weight"
    if output_tensor not in tensors:
        reason = f"it lacks the tensor `{output_tensor}`, which computes the score"
    elif labels > 1 and not ranks:
        reason = f"it has {labels} labels, where a reranker has one score"
    else:
        return True
    raise ModelLoadError(f"{paths[0]} is a classifier that Stoker cannot serve: {reason}")
