"""Finds out what a model is and what it can do, without loading its weights."""

from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.measuring import without_tokenizer
from stoker_engine.backend.weights import Weights
from stoker_engine.prompt.builder import probe_template
from stoker_engine.prompt.template_check import check_template
from stoker_engine.store.files import file_state
from stoker_protocol.errors import StokerError
from stoker_protocol.options import ChatOptions, ModelType
from stoker_protocol.results import Capability, ModelDetails


class ModelFacts(NamedTuple):
    """What a load would report. Callers share it, and must not change it."""

    type: ModelType
    details: ModelDetails
    capabilities: list[Capability]


def read_facts(
    paths: Sequence[Path],
    *,
    vision: bool,
    embeds: bool = False,
    template: str | None = None,
    with_capabilities: bool = True,
) -> ModelFacts:
    """Raise for a model that a load would refuse in any amount of memory.

    The capabilities need the tokenizer, which takes ten times as long to open as all the rest.
    """
    states = tuple(map(file_state, paths))
    return _read_facts(tuple(paths), states, vision, embeds, template, with_capabilities)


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


@lru_cache(256)
def _read_facts(
    paths: tuple[Path, ...],
    _states: object,
    vision: bool,
    embeds: bool,
    template: str | None,
    with_capabilities: bool,
) -> ModelFacts:
    if template:
        check_template(template)
    overrides = None if with_capabilities else without_tokenizer(paths[0])
    opened = Weights(paths, ChatOptions(), Placement(), no_alloc=True, overrides=overrides)
    with closing(opened) as weights:
        kind: ModelType = "VLM" if vision else "LLM"
        capabilities: list[Capability] = []
        if weights.reranks:
            kind, capabilities = "reranker", ["rerank"]
        elif weights.embeds or embeds:
            kind, capabilities = "embedding", ["embeddings"]
        elif with_capabilities:
            capabilities = text_capabilities(weights, template, vision=vision)
        return ModelFacts(kind, weights.details, capabilities if with_capabilities else [])
