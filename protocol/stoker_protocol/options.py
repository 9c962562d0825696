"""Sampling and load options (`chatOpts`), and the catalogue, which gives ids to models."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

MAX_TEMPLATE_LENGTH = 200_000

Name = Annotated[str, Meta(min_length=1, max_length=4096)]
AnswerName = Annotated[str, Meta(min_length=1, max_length=256)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1)]
Priority = Literal["interactive", "normal", "background"]
KvCacheType = Literal["f32", "f16", "q8_0", "q4_0"]
ModelType = Literal["LLM", "VLM", "embedding", "reranker"]
LogLevel = Literal["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "SILENT"]
LOG_LEVELS: dict[LogLevel, int] = dict(
    zip(get_args(LogLevel), (5, 10, 20, 30, 40, 60), strict=True)
)
"""The number of each level in Python's `logging`."""


class SamplerOptions(Struct, kw_only=True, omit_defaults=True):
    """The sampling options for which every model has a default. None means unset."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        for name in ("temperature", "repetition_penalty"):
            if getattr(self, name) == math.inf:
                raise ValueError(f"`{name}` must be finite")

    def overridden_by(self, other: "SamplerOptions") -> "SamplerOptions":
        """Return only this class's fields, taking each from `other` if it is set there."""
        return with_defaults(with_defaults(SamplerOptions(), other), self)


class Sampling(SamplerOptions, kw_only=True, forbid_unknown_fields=True):
    """The sampling options of a request, or their defaults in `chatOpts`. None means unset."""

    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: StopString | list[StopString] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    ignore_eos: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise ValueError("`seed` must fit in 64 bits")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class LoraAdapter(Struct, frozen=True, forbid_unknown_fields=True):
    """A LoRA adapter: a GGUF file's path or Hugging Face name, and the weight of its delta."""

    name: Name
    scale: Annotated[float, Meta(ge=-1000, le=1000)] = 1.0


class ChatOptions(Sampling, kw_only=True):
    """A model's load options and default sampling options."""

    context_window_size: Positive | None = None
    gpu_layers: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    """-1 offloads every layer. If unset, as many layers as fit are offloaded."""
    cpu_expert_layers: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    """How many of the first layers keep their experts in RAM: -1 for all, unset for as needed."""
    devices: Annotated[list[Name], Meta(min_length=1, max_length=16)] | None = None
    tensor_split: (
        Annotated[list[Annotated[float, Meta(ge=0, le=1e9)]], Meta(max_length=16)] | None
    ) = None
    flash_attention: bool | None = None
    kv_cache_type: KvCacheType | None = None
    image_max_tokens: Positive | None = None
    chat_template: Annotated[str, Meta(min_length=1, max_length=MAX_TEMPLATE_LENGTH)] | None = None
    """Jinja text to use in place of the model's own template. It needs no separate load."""
    lora_adapters: Name | Annotated[list[Name | LoraAdapter], Meta(max_length=16)] | None = None
    draft_model: Name | None = None
    """A smaller model with the same vocabulary, which proposes tokens for speculative decoding."""
    mtp: bool | None = None
    """Whether the model's own multi-token prediction head proposes tokens."""
    pinned: bool | None = None
    ttl_seconds: Annotated[float, Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensor_split is not None and not any(self.tensor_split):
            raise ValueError("`tensor_split` needs a share above 0")
        if self.flash_attention is False and (self.kv_cache_type or "").startswith("q"):
            raise ValueError("A quantised `kv_cache_type` needs `flash_attention`")

    @property
    def adapters(self) -> tuple[LoraAdapter, ...]:
        """`lora_adapters` in its long form."""
        given = [self.lora_adapters] if isinstance(self.lora_adapters, str) else self.lora_adapters
        return tuple(LoraAdapter(each) if isinstance(each, str) else each for each in given or ())

    def rename_models(self, rename: Callable[[str], str]) -> None:
        """Apply `rename` to the names of the draft model and the adapters."""
        self.draft_model = self.draft_model and rename(self.draft_model)
        if adapters := self.adapters:
            self.lora_adapters = [LoraAdapter(rename(each.name), each.scale) for each in adapters]


_OTHER_OPTION_NAMES = {
    "context_window_size": "num_ctx n_ctx ctx_size context_length context_size max_model_len",
    "gpu_layers": "num_gpu n_gpu_layers ngl",
    "cpu_expert_layers": "n_cpu_moe cpu_moe",
    "flash_attention": "flash_attn",
    "kv_cache_type": "cache_type_k cache_type_v kv_cache_dtype",
    "max_tokens": "num_predict n_predict max_new_tokens max_output_tokens",
    "repetition_penalty": "repeat_penalty",
    "ttl_seconds": "keep_alive ttl",
}
OPTION_SYNONYMS = {
    other: name for name, others in _OTHER_OPTION_NAMES.items() for other in others.split()
}
"""The option that errors suggest for a name from Ollama, llama.cpp, LM Studio or vLLM."""


class CatalogueEntry(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Gives an id and default options to a model, a plugin engine or a pair of models."""

    model_id: Name
    model: Name | None = None
    overrides: ChatOptions | None = None
    model_type: ModelType | None = None
    integrity: Name | None = None
    engine: Name | None = None
    settings: dict[str, Any] = {}
    chat_model: Name | None = None
    image_to_text_model: Name | None = None

    def __post_init__(self) -> None:
        if self.chat_model or self.image_to_text_model:
            if not (self.chat_model and self.image_to_text_model) or self.model or self.engine:
                raise ValueError("`chat_model` and `image_to_text_model` go together, for `model`")
        elif not self.model:
            raise ValueError("Object missing required field `model`")
        elif self.settings and not self.engine:
            raise ValueError("`settings` are for an `engine`")

    @property
    def source(self) -> str:
        """The name of the model that generates the answer."""
        return self.model or self.chat_model or self.model_id

    @property
    def name_and_options(self) -> tuple[str, ChatOptions | None]:
        """The `modelId` and `chatOpts` with which to request this entry.

        An entry that is more than an alias is requested by its id, so the worker's own catalogue
        must have it too.
        """
        return (self.source, self.overrides) if self.is_alias else (self.model_id, None)

    @property
    def is_alias(self) -> bool:
        """Whether `source` and `overrides` describe the entry completely."""
        return not (self.model_type or self.integrity or self.engine or self.chat_model)


class AppConfig(Struct, forbid_unknown_fields=True):
    """A client's catalogue of models."""

    model_list: Annotated[list[CatalogueEntry], Meta(max_length=10_000)]

    def __post_init__(self) -> None:
        seen = set()
        for entry in self.model_list:
            if entry.model_id in seen:
                raise ValueError(f"The model id {entry.model_id!r} is given twice")
            seen.add(entry.model_id)

    def rename_models(self, rename: Callable[[str], str]) -> None:
        """Apply `rename` to each model's and adapter's name, but not to another entry's id."""
        ids = {entry.model_id for entry in self.model_list}
        for entry in self.model_list:
            if entry.overrides:
                entry.overrides.rename_models(rename)
            for key in ("model", "chat_model", "image_to_text_model"):
                if (name := getattr(entry, key)) and (name == entry.model_id or name not in ids):
                    setattr(entry, key, rename(name))


S = TypeVar("S", bound=SamplerOptions)


def with_defaults(options: S, defaults: SamplerOptions | None) -> S:
    """Return a copy of `options` whose unset fields are taken from `defaults`."""
    if defaults is None:
        return options
    unset = (name for name in defaults.__struct_fields__ if getattr(options, name, ...) is None)
    return msgspec.structs.replace(options, **{name: getattr(defaults, name) for name in unset})
