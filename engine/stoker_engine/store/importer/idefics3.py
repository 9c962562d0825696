"""Idefics3 and SmolVLM: a Llama, and a SigLIP image encoder that goes in a file of its own."""

from collections.abc import Iterator

from gguf import MODEL_ARCH, GGUFWriter, VisionProjectorType, get_tensor_name_map
from msgspec import Struct, field

from stoker_engine.store.importer.checkpoint import Checkpoint, StoredTensor, unsupported
from stoker_engine.store.importer.llama import Llama, LlamaConfig
from stoker_engine.store.importer.writer import Tensor
from stoker_protocol.options import Positive

_VISION = ("model.vision_model.", "model.connector.")


class _Vision(Struct):
    """transformers leaves out of the file whatever has these values."""

    hidden_size: Positive = 1152
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 16
    image_size: Positive = 224
    patch_size: Positive = 32
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Idefics3Config(Struct):
    text_config: LlamaConfig
    vision_config: _Vision
    scale_factor: Positive = 2


class _Size(Struct):
    longest_edge: Positive | None = None


class _Preprocessor(Struct):
    size: _Size = field(default_factory=_Size)
    do_image_splitting: bool = True
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)


class Idefics3(Llama):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read("config.json", _Idefics3Config)
        if config.text_config.model_type != "llama":
            raise unsupported(f"an Idefics3 whose text model is {config.text_config.model_type}")
        super().__init__(checkpoint, config.text_config)
        self.projector = _Projector(checkpoint, config)

    def _stored(self) -> dict[str, StoredTensor]:
        return {
            name.replace("model.text_model.", "model."): stored
            for name, stored in super()._stored().items()
            if not name.startswith(_VISION)
        }


class _Projector:
    gguf_name = "clip"

    def __init__(self, checkpoint: Checkpoint, config: _Idefics3Config) -> None:
        self._checkpoint, self._config = checkpoint, config
        self._images = checkpoint.read("preprocessor_config.json", _Preprocessor)
        if (activation := config.vision_config.hidden_act) not in ("gelu_pytorch_tanh", "gelu"):
            raise unsupported(f"an image encoder with the activation {activation}")

    def write_metadata(self, writer: GGUFWriter) -> None:
        vision, images = self._config.vision_config, self._images
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
        writer.add_vision_embedding_length(vision.hidden_size)
        writer.add_vision_feed_forward_length(vision.intermediate_size)
        writer.add_vision_block_count(vision.num_hidden_layers)
        writer.add_vision_head_count(vision.num_attention_heads)
        writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_size(vision.image_size)
        writer.add_vision_patch_size(vision.patch_size)
        writer.add_vision_projector_scale_factor(self._config.scale_factor)
        writer.add_vision_projection_dim(self._config.text_config.hidden_size)
        longest_edge = images.size.longest_edge or 4 * vision.image_size
        writer.add_vision_preproc_image_size(
            longest_edge if images.do_image_splitting else vision.image_size
        )
        writer.add_vision_image_mean(images.image_mean if images.do_normalize else [0.0] * 3)
        writer.add_vision_image_std(images.image_std if images.do_normalize else [1.0] * 3)

    def tensors(self) -> Iterator[Tensor]:
        names = get_tensor_name_map(MODEL_ARCH.MMPROJ, self._config.vision_config.num_hidden_layers)
        for source, stored in self._checkpoint.tensors().items():
            if not source.startswith(_VISION):
                continue
            if (name := names.get_name(source, try_suffixes=(".weight", ".bias"))) is None:
                raise unsupported(f"an image encoder with the tensor {source}")
            yield Tensor(name, stored.shape, stored.read, exact=".embeddings." in source)
