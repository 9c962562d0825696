"""BERT embedding models, such as MiniLM, BGE, E5 and GTE, and BERT rerankers (cross-encoders).

The sentence-transformers modules around the encoder are converted too, or refused if GGUF cannot
express them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, PoolingType, get_tensor_name_map
from msgspec import Struct

from stoker_engine.backend.weights import DOCUMENT_OFFSET_KEY
from stoker_engine.store.importer.checkpoint import Array, Checkpoint, unsupported
from stoker_engine.store.importer.wordpiece import WordPieceTokenizer
from stoker_engine.store.importer.writer import GgufContents, OutputTensor
from stoker_protocol.options import Positive

# llama.cpp has only the tanh approximation, which is within 0.0005 of the exact function.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_HEAD_PREFIXES = ("pooler.", "cls.", "classifier.")
_RERANKER_HEAD = {"bert.pooler.dense": "cls", "classifier": "cls.output"}


class _BertConfig(Struct):
    """A BERT's config.json."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    max_position_embeddings: Positive = 512
    type_vocab_size: Positive = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    id2label: dict[str, Any] | None = None


class Bert:
    """Converts a BERT checkpoint to an embedding model."""

    gguf_name = "bert"
    projector: GgufContents | None = None
    _vocabulary_copies = 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read("config.json", _BertConfig)
        if config.hidden_act not in _GELUS:
            raise unsupported(f"a BERT with the activation {config.hidden_act}")
        if config.position_embedding_type != "absolute":
            raise unsupported(f"a BERT with {config.position_embedding_type} positions")
        if config.is_decoder:
            raise unsupported("a BERT that is a decoder")
        self._pipeline = self._read_pipeline()
        self._tokenizer = WordPieceTokenizer(checkpoint, force_lowercase=self._pipeline.lowercase)

    def _read_pipeline(self) -> "_SentenceTransformer":
        return _read_sentence_transformer(self._checkpoint)

    def write_metadata(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_token_type_count(config.type_vocab_size)
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pipeline.pooling)
        self._tokenizer.write(writer, config.vocab_size, self._vocabulary_copies)

    def tensors(self) -> Iterator[OutputTensor]:
        names = get_tensor_name_map(MODEL_ARCH.BERT, self._config.num_hidden_layers)
        for source, stored in self._checkpoint.tensors().items():
            # The oldest checkpoints keep TensorFlow's names for a norm's two parts.
            normalised = source.replace(".gamma", ".weight").replace(".beta", ".bias")
            if (normalised := normalised.removeprefix("bert.")).startswith(_HEAD_PREFIXES):
                continue
            if (name := names.get_name(normalised, try_suffixes=(".weight", ".bias"))) is None:
                raise unsupported(f"a BERT with the tensor {source}")
            keep_float32 = name in ("position_embd.weight", "token_types.weight")
            yield OutputTensor(name, stored.shape, stored.read, keep_float32)


class BertReranker(Bert):
    """Converts a BERT that classifies a pair of texts, with one label, to a reranker.

    The vocabulary is written twice, as `DOCUMENT_OFFSET_KEY` explains.
    """

    _vocabulary_copies = 2

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # Without `id2label`, transformers gives a classifier two labels.
        if (labels := len(self._config.id2label or ()) or 2) != 1:
            raise unsupported(f"a classifier with {labels} labels, where a reranker has one score")

    def _read_pipeline(self) -> "_SentenceTransformer":
        return _SentenceTransformer(PoolingType.RANK, lowercase=False)

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        self._tokenizer.write_pair_layout(writer)
        writer.add_uint32(DOCUMENT_OFFSET_KEY, self._config.vocab_size)

    def tensors(self) -> Iterator[OutputTensor]:
        encoder = {each.name: each for each in super().tensors()}
        stored = self._checkpoint.tensors()
        words, types = encoder.pop("token_embd.weight", None), encoder.get("token_types.weight")
        if not (words and types):
            raise unsupported("a reranker without token and token type embeddings")

        def read_both_halves() -> Array:
            in_query, by_type = words.read(), types.read()[:2]
            return np.concatenate([in_query, in_query + (by_type[-1] - by_type[0])])

        yield OutputTensor(words.name, (2 * words.shape[0], *words.shape[1:]), read_both_halves)
        yield from encoder.values()
        for (module, name), part in product(_RERANKER_HEAD.items(), ("weight", "bias")):
            if (tensor := stored.get(f"{module}.{part}")) is None:
                raise unsupported(f"a reranker without the tensor {module}.{part}")
            yield OutputTensor(f"{name}.{part}", tensor.shape, tensor.read, keep_float32=True)


_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _ModuleEntry(Struct):
    """An entry of sentence-transformers' modules.json."""

    type: str
    path: str = ""


class _SentenceBertConfig(Struct):
    """The fields of sentence_bert_config.json that the importer reads."""

    do_lower_case: bool = False


class _PromptConfig(Struct):
    """The prompts in config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


@dataclass(frozen=True)
class _SentenceTransformer:
    """The steps that sentence-transformers adds around the encoder."""

    pooling: PoolingType
    lowercase: bool


def _read_sentence_transformer(checkpoint: Checkpoint) -> _SentenceTransformer:
    if not checkpoint.has("modules.json"):  # sentence-transformers defaults to mean pooling.
        return _SentenceTransformer(PoolingType.MEAN, lowercase=False)
    modules = checkpoint.read("modules.json", list[_ModuleEntry])
    kinds = [_module_kind(module) for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(f"an embedding model with the modules {', '.join(kinds) or '(none)'}")
    prompts = checkpoint.read("config_sentence_transformers.json", _PromptConfig, _PromptConfig())
    if prompt := prompts.prompts.get(prompts.default_prompt_name or ""):
        raise unsupported(f"an embedding model that puts {prompt!r} before every text")
    pooling = checkpoint.read(f"{modules[1].path}/config.json".lstrip("/"), dict[str, Any])
    encoder = checkpoint.read(
        "sentence_bert_config.json", _SentenceBertConfig, _SentenceBertConfig()
    )
    return _SentenceTransformer(_pooling_type(pooling), encoder.do_lower_case)


def _module_kind(module: _ModuleEntry) -> str:
    """A built-in module's class name, since its path varies by release, or else the full path."""
    built_in = module.type.startswith("sentence_transformers.")
    return module.type.rpartition(".")[2] if built_in else module.type


def _pooling_type(config: dict[str, Any]) -> PoolingType:
    """Read the pooling mode. Newer configs name it, and older ones have a flag for each mode."""
    prefix = "pooling_mode_"
    flagged = [key[len(prefix) :] for key, on in config.items() if on and key.startswith(prefix)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if modes not in _POOLINGS:
        raise unsupported(f"an embedding model that pools by {modes}")
    return _POOLINGS[modes]
