"""Idefics3 and SmolVLM: a Llama text model, and a SigLIP vision encoder in an mmproj file."""

from collections.abc import Iterator

from gguf import MODEL_ARCH, GGUFWriter, VisionProjectorType, get_tensor_name_map
from msgspec import Struct, field

from stoker_engine.store.importer.checkpoint import Checkpoint, CheckpointTensor, unsupported
from stoker_engine.store.importer.llama import Llama, LlamaConfig
from stoker_engine.store.importer.writer import OutputTensor
from stoker_protocol.options import Positive

_VISION_PREFIXES = ("model.vision_model.", "model.connector.")


class _VisionConfig(Struct):
    """The `vision_config` in config.json, where transformers omits the default values."""

    hidden_size: Positive = 1152
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 16
    image_size: Positive = 224
    patch_size: Positive = 32
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Idefics3Config(Struct):
    """An Idefics3's config.json."""

    text_config: LlamaConfig
    vision_config: _VisionConfig
    scale_factor: Positive = 2


class _ImageSize(Struct):
    """The `size` section of preprocessor_config.json."""

    longest_edge: Positive | None = None


class _PreprocessorConfig(Struct):
    """The fields of preprocessor_config.json that the importer reads."""

    size: _ImageSize = field(default_factory=_ImageSize)
    do_image_splitting: bool = True
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)


class Idefics3(Llama):
    """Converts an Idefics3 checkpoint's text model, and provides its projector."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read("config.json", _Idefics3Config)
        if config.text_config.model_type != "llama":
            raise unsupported(f"an Idefics3 whose text model is {config.text_config.model_type}")
        super().__init__(checkpoint, config.text_config)
        self.projector = _Idefics3Projector(checkpoint, config)

    def _text_tensors(self) -> dict[str, CheckpointTensor]:
        return {
            name.replace("model.text_model.", "model."): stored
            for name, stored in super()._text_tensors().items()
            if not name.startswith(_VISION_PREFIXES)
        }


class _Idefics3Projector:
    """Converts an Idefics3 checkpoint's vision encoder and connector."""

    gguf_name = "clip"

    def __init__(self, checkpoint: Checkpoint, config: _Idefics3Config) -> None:
        self._checkpoint, self._config = checkpoint, config
        self._preprocessor = checkpoint.read("preprocessor_config.json", _PreprocessorConfig)
        if (activation := config.vision_config.hidden_act) not in ("gelu_pytorch_tanh", "gelu"):
            raise unsupported(f"an image encoder with the activation {activation}")

    def write_metadata(self, writer: GGUFWriter) -> None:
        vision, preprocessor = self._config.vision_config, self._preprocessor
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
        longest_edge = preprocessor.size.longest_edge or 4 * vision.image_size
        writer.add_vision_preproc_image_size(
            longest_edge if preprocessor.do_image_splitting else vision.image_size
        )
        writer.add_vision_image_mean(
            preprocessor.image_mean if preprocessor.do_normalize else [0.0] * 3
        )
        writer.add_vision_image_std(
            preprocessor.image_std if preprocessor.do_normalize else [1.0] * 3
        )

    def tensors(self) -> Iterator[OutputTensor]:
        names = get_tensor_name_map(MODEL_ARCH.MMPROJ, self._config.vision_config.num_hidden_layers)
        for source, stored in self._checkpoint.tensors().items():
            if not source.startswith(_VISION_PREFIXES):
                continue
            if (name := names.get_name(source, try_suffixes=(".weight", ".bias"))) is None:
                raise unsupported(f"an image encoder with the tensor {source}")
            yield OutputTensor(
                name, stored.shape, stored.read, keep_float32=".embeddings." in source
            )
