"""The BERT encoder, as an embedding model: MiniLM, BGE, E5, GTE and their like."""

from collections.abc import Iterator

from gguf import MODEL_ARCH, GGUFWriter, get_tensor_name_map
from msgspec import Struct

from stoker_engine.store.importer.architecture import Contents, Tensor
from stoker_engine.store.importer.checkpoint import Checkpoint, unsupported
from stoker_engine.store.importer.pipeline import read_pipeline
from stoker_engine.store.importer.wordpiece import WordPiece
from stoker_protocol.options import Positive

# llama.cpp has only the tanh approximation, which is within 0.0005 of the exact function.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_HEADS = ("pooler.", "cls.")


class _Config(Struct):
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


class Bert:
    gguf_name = "bert"
    projector: Contents | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read("config.json", _Config)
        if config.hidden_act not in _GELUS:
            raise unsupported(f"a BERT with the activation {config.hidden_act}")
        if config.position_embedding_type != "absolute":
            raise unsupported(f"a BERT with {config.position_embedding_type} positions")
        if config.is_decoder:
            raise unsupported("a BERT that is a decoder")
        self._pipeline = read_pipeline(checkpoint)
        self._tokenizer = WordPiece(checkpoint, lower_first=self._pipeline.lowers_case)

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
        self._tokenizer.write(writer, config.vocab_size)

    def tensors(self) -> Iterator[Tensor]:
        names = get_tensor_name_map(MODEL_ARCH.BERT, self._config.num_hidden_layers)
        for source, stored in self._checkpoint.tensors().items():
            # The oldest checkpoints keep TensorFlow's names for a norm's two parts.
            plain = source.replace(".gamma", ".weight").replace(".beta", ".bias")
            if (plain := plain.removeprefix("bert.")).startswith(_HEADS):
                continue
            if (name := names.get_name(plain, try_suffixes=(".weight", ".bias"))) is None:
                raise unsupported(f"a BERT with the tensor {source}")
            exact = name in ("position_embd.weight", "token_types.weight")
            yield Tensor(name, stored.shape, stored.read, exact)
