"""Finds out what a model is and what it can do, without loading its weights."""

from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.model_summary import ModelSummary
from stoker_engine.backend.weights import Weights
from stoker_engine.prompt.builder import probe_template
from stoker_engine.prompt.template_check import check_template
from stoker_engine.store.files import file_state
from stoker_protocol.errors import StokerError
from stoker_protocol.options import ChatOptions, ModelType
from stoker_protocol.results import Capability


def model_type(summary: ModelSummary, *, vision: bool, embeds: bool = False) -> ModelType:
    """`embeds` says that the model is wanted for embeddings even if it could generate text."""
    if summary.reranks:
        return "reranker"
    if summary.embeds or embeds:
        return "embedding"
    return "VLM" if vision else "LLM"


def read_capabilities(
    paths: Sequence[Path], kind: ModelType, template: str | None
) -> list[Capability]:
    """Raise for a model that a load would refuse in any amount of memory."""
    return [*_read_capabilities(tuple(paths), tuple(map(file_state, paths)), kind, template)]


def text_capabilities(weights: Weights, template: str | None, *, vision: bool) -> list[Capability]:
    """What a model that generates text can do. `template` replaces its own chat template."""
    try:
        probed = probe_template(template or weights.chat_template, weights.vocabulary)
    except StokerError:  # The model has no chat template that works.
        probed = None
    found: dict[Capability, object] = {
        "completion": True,
        "chat": probed,
        "tools": probed,  # If a template knows no tools, the prompt describes them.
        "reasoning": probed and probed.reasoning,
        "vision": vision,
        "fill_in_the_middle": weights.vocabulary.fim_ids,
    }
    return [name for name, present in found.items() if present]


@lru_cache(64)
def _read_capabilities(
    paths: tuple[Path, ...], _states: object, kind: ModelType, template: str | None
) -> list[Capability]:
    if template:
        check_template(template)
    with closing(Weights(paths, ChatOptions(), Placement(), no_alloc=True)) as weights:
        if weights.embeds or kind == "embedding":
            return ["rerank" if weights.reranks else "embeddings"]
        return text_capabilities(weights, template, vision=kind == "VLM")
