"""The importer's entry points: convert a checkpoint, preview the result, or estimate its size."""

import math
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
from msgspec import Struct

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store.filenames import IMPORT_QUANTS, K_QUANT_BITS, imported_projector_path
from stoker_engine.store.hub import Repository
from stoker_engine.store.importer.bert import Bert, BertReranker
from stoker_engine.store.importer.checkpoint import INDEX, Checkpoint, unsupported
from stoker_engine.store.importer.idefics3 import Idefics3
from stoker_engine.store.importer.llama import Llama
from stoker_engine.store.importer.writer import Architecture, GgufOutput, KQuantOutput, write_all
from stoker_engine.store.preview import Preview, copy_header
from stoker_protocol.errors import ModelLoadError, ModelNotFoundError
from stoker_protocol.results import StoredModel

ARCHITECTURES: dict[str, type[Architecture]] = {
    "LlamaForCausalLM": Llama,
    "BertModel": Bert,
    "BertForMaskedLM": Bert,
    "BertForSequenceClassification": BertReranker,
    "Idefics3ForConditionalGeneration": Idefics3,
}

# Only llama.cpp's quantiser knows which type each tensor of a K-quant gets. A preview has the first
# of these types that is no smaller on average.
_PREVIEW_QUANT_BITS = {"Q4_0": 4.5, "Q4_1": 5.0, "Q5_0": 5.5, "Q5_1": 6.0, "Q8_0": 8.5}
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
    weights = _download_metadata(repository, checkpoint, quant)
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
    if quant in K_QUANT_BITS:
        # The quantiser's input has the checkpoint's own type, so the weights are rounded only once.
        largest = max(
            checkpoint.tensors().values(), key=lambda each: math.prod(each.shape), default=None
        )
        unquantised = GgufOutput(target, architecture, largest.dtype if largest else "F32")
        outputs = [KQuantOutput(unquantised, quant)]
    else:
        outputs = [GgufOutput(target, architecture, quant)]
    write_all([*_projector_outputs(architecture, target, quant), *outputs], report)


def preview_repository(
    model: StoredModel, repository: Repository, quant: str, folder: Path
) -> Preview:
    """Preview an import from the checkpoint's metadata, and from the headers of its weights."""
    checkpoint = Checkpoint(folder / "checkpoint")
    try:
        for name in _download_metadata(repository, checkpoint, quant):
            read = partial(repository.read, name)
            copy_header(name, repository.size(name), read, checkpoint.folder / name)
    except ModelLoadError as error:
        return _refused(model, error)
    return preview_folder(model, checkpoint.folder, quant, folder)


def preview_folder(model: StoredModel, source: Path, quant: str, folder: Path) -> Preview:
    """Write the previews of what `convert` would write, and correct the model's estimated size."""
    target, bits = folder / f"imported-{quant}.gguf", K_QUANT_BITS.get(quant)
    written = next(q for q, each in _PREVIEW_QUANT_BITS.items() if each >= bits) if bits else quant
    try:
        architecture = _architecture_for(Checkpoint(source), quant)
        projectors = _projector_outputs(architecture, target, quant)
        for each in projectors:
            each.write_preview()
        GgufOutput(target, architecture, written).write_preview(quant)
    except ModelLoadError as error:
        return _refused(model, error)
    projector = projectors[0].path if projectors else None
    if not bits:
        model.size = sum(path.stat().st_size for path in (target, projector) if path)
    return Preview(model, target, projector)


def _refused(model: StoredModel, error: ModelLoadError) -> Preview:
    model.load_error, model.quantizations = error.message, []
    return Preview(model)


def _projector_outputs(architecture: Architecture, target: Path, quant: str) -> list[GgufOutput]:
    if not architecture.projector:
        return []
    # Below eight bits, a vision encoder is much less accurate and no faster.
    projector_quant = "Q8_0" if quant.startswith("Q") else quant
    return [GgufOutput(imported_projector_path(target), architecture.projector, projector_quant)]


def _download_metadata(repository: Repository, checkpoint: Checkpoint, quant: str) -> list[str]:
    """Fetch the small files, refuse what cannot be converted, and return the weights' names."""
    repository.download_small(repository.existing("config.json"), checkpoint.folder)
    _architecture_class(checkpoint, quant)
    repository.download_small([*filter(_is_metadata, repository.filenames)], checkpoint.folder)
    _architecture_for(checkpoint, quant)
    weights = checkpoint.weight_files()
    if not set(weights) <= set(repository.filenames):
        raise unsupported("a checkpoint that has no safetensors weights")
    return weights


def _is_metadata(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _METADATA_FILES)


def _architecture_for(checkpoint: Checkpoint, quant: str) -> Architecture:
    return _architecture_class(checkpoint, quant)(checkpoint)


def _architecture_class(checkpoint: Checkpoint, quant: str) -> type[Architecture]:
    if not checkpoint.has("config.json"):
        raise ModelLoadError("This is no checkpoint: it has no config.json. Name a GGUF file.")
    config = checkpoint.read("config.json", _ArchitectureConfig)
    name = config.architectures[0] if config.architectures else "(none is named)"
    if name not in ARCHITECTURES:
        raise unsupported(f"the architecture {name}, only {', '.join(ARCHITECTURES)}")
    if config.quantization_config:
        raise unsupported("a checkpoint that is already quantised")
    if quant not in IMPORT_QUANTS:
        choices = ", ".join(IMPORT_QUANTS)
        message = f"A checkpoint cannot be imported as {quant}. Choose one of {choices}."
        raise ModelNotFoundError(message, available=list(IMPORT_QUANTS))
    return ARCHITECTURES[name]


class _SizeConfig(Struct):
    """The fields of config.json that an estimate needs."""

    dtype: str | None = None
    torch_dtype: str | None = None
    vision_config: object = None
    architectures: list[str] | None = None
    vocab_size: int | None = None
    hidden_size: int | None = None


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
    if sizes and ARCHITECTURES.get((config.architectures or [""])[0]) is BertReranker:
        parameters += (config.vocab_size or 0) * (config.hidden_size or 0)  # It is written twice.
    size = temporary = 0
    if quant in K_QUANT_BITS:
        size, temporary = int(parameters * K_QUANT_BITS[quant] / 8), sum(sizes.values())
    elif quant in IMPORT_QUANTS:
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[quant]]
        size = parameters * block_bytes // block
    return ImportEstimate(list(sizes), size, bool(config.vision_config), size + temporary)
