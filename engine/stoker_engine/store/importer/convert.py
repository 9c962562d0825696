"""The importer's entry points: convert a checkpoint, or estimate the size of the result."""

import math
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
from msgspec import Struct

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store.hub import Repository
from stoker_engine.store.importer.bert import Bert, BertReranker
from stoker_engine.store.importer.checkpoint import INDEX, Checkpoint, unsupported
from stoker_engine.store.importer.idefics3 import Idefics3
from stoker_engine.store.importer.llama import Llama
from stoker_engine.store.importer.writer import Architecture, GgufOutput, KQuantOutput, write_all
from stoker_protocol.errors import ModelLoadError, ModelNotFoundError

ARCHITECTURES: dict[str, type[Architecture]] = {
    "LlamaForCausalLM": Llama,
    "BertModel": Bert,
    "BertForMaskedLM": Bert,
    "BertForSequenceClassification": BertReranker,
    "Idefics3ForConditionalGeneration": Idefics3,
}

# A K-quant mixes several tensor types. These are its average bits per weight in Llama 3 8B.
_K_QUANT_BITS = {
    "Q6_K": 6.6,
    "Q5_K_M": 5.7,
    "Q5_K_S": 5.6,
    "Q4_K_M": 4.9,
    "Q4_K_S": 4.7,
    "Q3_K_L": 4.3,
    "Q3_K_M": 4.0,
    "Q3_K_S": 3.7,
    "Q2_K": 3.2,
}
_QUANTS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", *_K_QUANT_BITS, "F16", "BF16", "F32")
_BYTES_PER_PARAMETER = {"float16": 2, "bfloat16": 2}
_METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
    INDEX,
)


class _ArchitectureConfig(Struct):
    """The fields of config.json that decide whether a checkpoint can be imported."""

    architectures: list[str] = []
    quantization_config: object = None


def convert_repository(
    repository: Repository,
    cached_weights: dict[str, Path],
    target: Path,
    quant: str,
    report: ProgressCallback,
) -> None:
    """Download and convert. What cannot be converted is refused before its weights are fetched."""
    checkpoint = Checkpoint(target.parent / "checkpoint", cached_weights)
    metadata = [name for name in repository.filenames if _is_metadata(name)]
    repository.download_small(metadata, checkpoint.folder)
    _architecture_for(checkpoint, quant)
    weights = checkpoint.weight_files()
    if not set(weights) <= set(repository.filenames):
        raise unsupported("a checkpoint that has no safetensors weights")
    missing = [name for name in weights if name not in cached_weights]
    repository.download(missing, checkpoint.folder, report)
    _convert(checkpoint, target, quant, report)
    shutil.rmtree(checkpoint.folder)


def convert(source: Path, target: Path, quant: str, report: ProgressCallback) -> None:
    """Convert a checkpoint. A vision model also gets a projector, named `mmproj-<target>`.

    The target appears only when it and its projector are complete.
    """
    _convert(Checkpoint(source), target, quant, report)


def _convert(checkpoint: Checkpoint, target: Path, quant: str, report: ProgressCallback) -> None:
    architecture = _architecture_for(checkpoint, quant)
    outputs: list[GgufOutput | KQuantOutput]
    if quant in _K_QUANT_BITS:
        # The quantiser's input has the checkpoint's own type, so the weights are rounded only once.
        largest = max(
            checkpoint.tensors().values(), key=lambda each: math.prod(each.shape), default=None
        )
        unquantised = GgufOutput(target, architecture, largest.dtype if largest else "F32")
        outputs = [KQuantOutput(unquantised, quant)]
    else:
        outputs = [GgufOutput(target, architecture, quant)]
    if projector := architecture.projector:
        # Below eight bits, a vision encoder is much less accurate and no faster.
        projector_quant = "Q8_0" if quant.startswith("Q") else quant
        outputs.insert(
            0, GgufOutput(target.with_name(f"mmproj-{target.name}"), projector, projector_quant)
        )
    write_all(outputs, report)


def _is_metadata(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _METADATA_FILES)


def _architecture_for(checkpoint: Checkpoint, quant: str) -> Architecture:
    if not checkpoint.has("config.json"):
        raise ModelLoadError("This is no checkpoint: it has no config.json. Name a GGUF file.")
    config = checkpoint.read("config.json", _ArchitectureConfig)
    name = config.architectures[0] if config.architectures else "(none is named)"
    if name not in ARCHITECTURES:
        raise unsupported(f"the architecture {name}, only {', '.join(ARCHITECTURES)}")
    if config.quantization_config:
        raise unsupported("a checkpoint that is already quantised")
    if quant not in _QUANTS:
        message = f"A checkpoint cannot be imported as {quant}. Choose one of {', '.join(_QUANTS)}."
        raise ModelNotFoundError(message, available=list(_QUANTS))
    return ARCHITECTURES[name](checkpoint)


class _SizeConfig(Struct):
    """The fields of config.json that an estimate needs."""

    dtype: str | None = None
    torch_dtype: str | None = None
    vision_config: object = None


@dataclass(frozen=True)
class ImportEstimate:
    """What an import would read and write, estimated without reading the weights."""

    weights: list[str]
    """The safetensors files that exist, in order."""
    size: int
    """The size of the result in bytes, or 0 if there are no weights or no such quantisation."""
    vision: bool
    disk_space: int
    """The most bytes that the conversion has on disk at once."""

    def require_importable(self, name: str) -> None:
        if not self.weights:
            raise ModelLoadError(f"{name} is no checkpoint: it has no safetensors weights")
        if not self.size:
            raise ModelNotFoundError(f"{name} names a type that no checkpoint can be imported as")


def estimate_folder(folder: Path, quant: str) -> ImportEstimate:
    checkpoint = Checkpoint(folder)
    weights = filter(checkpoint.has, checkpoint.weight_files())
    return _estimate(checkpoint, {name: (folder / name).stat().st_size for name in weights}, quant)


def estimate_repository(repository: Repository, quant: str) -> ImportEstimate:
    with TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder))
        repository.download_small(repository.existing("config.json", INDEX), Path(folder))
        weights = repository.existing(*checkpoint.weight_files())
        return _estimate(checkpoint, {name: repository.size(name) for name in weights}, quant)


def _estimate(checkpoint: Checkpoint, sizes: dict[str, int], quant: str) -> ImportEstimate:
    config = checkpoint.read("config.json", _SizeConfig, _SizeConfig())
    parameters = sum(sizes.values()) // _BYTES_PER_PARAMETER.get(
        config.dtype or config.torch_dtype or "", 4
    )
    size = temporary = 0
    if quant in _K_QUANT_BITS:
        size, temporary = int(parameters * _K_QUANT_BITS[quant] / 8), sum(sizes.values())
    elif quant in _QUANTS:
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[quant]]
        size = parameters * block_bytes // block
    return ImportEstimate(list(sizes), size, bool(config.vision_config), size + temporary)
