"""The Llama architecture: Llama 1 to 3, SmolLM, TinyLlama and their fine-tunes."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType, get_tensor_name_map
from msgspec import Struct

from stoker_engine.store.importer.checkpoint import Array, Checkpoint, CheckpointTensor, unsupported
from stoker_engine.store.importer.sampling import write_sampling_defaults
from stoker_engine.store.importer.tokenizer import BpeTokenizer
from stoker_engine.store.importer.writer import GgufContents, OutputTensor
from stoker_protocol.options import Positive


class _RopeConfig(Struct):
    """The RoPE settings in config.json."""

    rope_type: str | None = None
    type: str = "default"
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class LlamaConfig(Struct):
    """A Llama's config.json. The defaults are transformers', which omits them in nested configs."""

    model_type: str = "llama"
    vocab_size: Positive = 32_000
    hidden_size: Positive = 4096
    intermediate_size: Positive = 11_008
    num_hidden_layers: Positive = 32
    num_attention_heads: Positive = 32
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    rope_theta: float = 10_000.0
    rope_scaling: _RopeConfig | None = None
    rope_parameters: _RopeConfig | None = None  # The name of `rope_scaling` since transformers 5.


class Llama:
    """Converts a Llama checkpoint."""

    gguf_name = "llama"
    projector: GgufContents | None = None

    def __init__(self, checkpoint: Checkpoint, config: LlamaConfig | None = None) -> None:
        self._checkpoint = checkpoint
        self._config = config = config or checkpoint.read("config.json", LlamaConfig)
        self._rope = config.rope_parameters or config.rope_scaling or _RopeConfig()
        self._scaling = self._rope.rope_type or self._rope.type
        self._theta = self._rope.rope_theta or config.rope_theta
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        if self._scaling not in ("default", "linear", "llama3"):
            raise unsupported(f"{self._scaling} RoPE scaling")
        if config.hidden_act != "silu":
            raise unsupported(f"a Llama with the activation {config.hidden_act}")
        self._tokenizer = BpeTokenizer(checkpoint)

    def write_metadata(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._theta)
        if self._scaling == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._rope.factor)
        self._tokenizer.write(writer, config.vocab_size)
        write_sampling_defaults(writer, self._checkpoint)

    def tensors(self) -> Iterator[OutputTensor]:
        names = get_tensor_name_map(MODEL_ARCH.LLAMA, self._config.num_hidden_layers)
        for source, stored in self._text_tensors().items():
            if source.endswith("rotary_emb.inv_freq"):
                continue
            if (name := names.get_name(source, try_suffixes=(".weight", ".bias"))) is None:
                raise unsupported(f"a Llama with the tensor {source}")
            rotated = ".attn_q." in name or ".attn_k." in name
            read = partial(self._read_interleaved, stored) if rotated else stored.read
            yield OutputTensor(name, stored.shape, read)
        if self._scaling == "llama3":
            yield OutputTensor(
                "rope_freqs.weight", (self._head_size // 2,), self._frequency_divisors
            )

    def _text_tensors(self) -> dict[str, CheckpointTensor]:
        return self._checkpoint.tensors()

    def _read_interleaved(self, stored: CheckpointTensor) -> Array:
        """Reorder rows for RoPE: transformers pairs i with i + half, llama.cpp with i + 1."""
        rows = np.arange(stored.shape[0]).reshape(-1, 2, self._head_size // 2)
        return stored.read()[rows.transpose(0, 2, 1).ravel()]

    def _frequency_divisors(self) -> Array:
        """Llama 3.1's RoPE divisors: `factor` for low frequencies, 1 for high, a blend between."""
        rope = self._rope
        frequencies = self._theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        rotations = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        unscaled_share = np.interp(rotations, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / (unscaled_share + (1 - unscaled_share) / rope.factor), np.float32)
