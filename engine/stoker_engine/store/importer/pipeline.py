"""Reads what sentence-transformers does around an encoder. What a GGUF cannot say is refused."""

from dataclasses import dataclass
from typing import Any

from gguf import PoolingType
from msgspec import Struct

from stoker_engine.store.importer.checkpoint import Checkpoint, unsupported

_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Module(Struct):
    type: str
    path: str = ""


class _Encoder(Struct):
    do_lower_case: bool = False


class _Prompts(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


@dataclass(frozen=True)
class Pipeline:
    pooling: PoolingType
    lowers_case: bool


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    if not checkpoint.has("modules.json"):  # sentence-transformers gives a bare encoder the mean.
        return Pipeline(PoolingType.MEAN, lowers_case=False)
    modules = checkpoint.read("modules.json", list[_Module])
    kinds = [_kind(module) for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(f"an embedding model with the modules {', '.join(kinds) or '(none)'}")
    prompts = checkpoint.read("config_sentence_transformers.json", _Prompts, _Prompts())
    if prompt := prompts.prompts.get(prompts.default_prompt_name or ""):
        raise unsupported(f"an embedding model that puts {prompt!r} before every text")
    pooling = checkpoint.read(f"{modules[1].path}/config.json".lstrip("/"), dict[str, Any])
    encoder = checkpoint.read("sentence_bert_config.json", _Encoder, _Encoder())
    return Pipeline(_pooling_type(pooling), encoder.do_lower_case)


def _kind(module: _Module) -> str:
    """The library moves its classes between releases. A model's own class keeps its whole name."""
    built_in = module.type.startswith("sentence_transformers.")
    return module.type.rpartition(".")[2] if built_in else module.type


def _pooling_type(config: dict[str, Any]) -> PoolingType:
    """A config names its modes, or in older releases has a flag for each."""
    prefix = "pooling_mode_"
    flagged = [key[len(prefix) :] for key, on in config.items() if on and key.startswith(prefix)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if modes not in _POOLINGS:
        raise unsupported(f"an embedding model that pools by {modes}")
    return _POOLINGS[modes]
