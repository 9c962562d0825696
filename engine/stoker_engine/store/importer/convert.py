"""Converts a checkpoint, one tensor at a time. The target exists only once it is whole."""

import math
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from msgspec import Struct

from stoker_engine.store.hub import Repository
from stoker_engine.store.importer.architecture import Architecture, Tensor
from stoker_engine.store.importer.checkpoint import INDEX, Checkpoint, unsupported
from stoker_engine.store.importer.llama import Llama
from stoker_engine.store.importer.tokenizer import Tokenizer
from stoker_engine.store.report import Report
from stoker_protocol.errors import ModelLoadError, ModelNotFoundError

ARCHITECTURES: dict[str, type[Architecture]] = {"LlamaForCausalLM": Llama}

_QUANTS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "F16", "BF16", "F32")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX,
)


class _Config(Struct):
    architectures: list[str] = []


def convert_repository(repository: Repository, target: Path, quant: str, report: Report) -> None:
    """Download and convert. What cannot be converted is refused before its weights are fetched."""
    checkpoint = Checkpoint(target.parent / "checkpoint")
    small = [name for name in _SMALL_FILES if name in repository.filenames]
    repository.download(small, checkpoint.folder, lambda *_: report("download", 0, 0))
    _inspect(checkpoint, quant)
    weights = checkpoint.weight_files()
    if not set(weights) <= set(repository.filenames):
        raise unsupported("a checkpoint that has no safetensors weights")
    repository.download(weights, checkpoint.folder, report)
    convert(checkpoint.folder, target, quant, report)
    shutil.rmtree(checkpoint.folder)


def convert(source: Path, target: Path, quant: str, report: Report) -> None:
    checkpoint = Checkpoint(source)
    architecture, tokenizer = _inspect(checkpoint, quant)
    tensors = list(architecture.tensors())
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, architecture.gguf_name)
    try:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.write_metadata(writer)
        tokenizer.write(writer, architecture.vocabulary_size)
        _write_tensors(writer, tensors, Type[quant], report)
        writer.close()
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        writer.close()
        partial.unlink(missing_ok=True)


def _inspect(checkpoint: Checkpoint, quant: str) -> tuple[Architecture, Tokenizer]:
    if not checkpoint.has("config.json"):
        raise ModelLoadError("This is no checkpoint: it has no config.json. Name a GGUF file.")
    names = checkpoint.read("config.json", _Config).architectures
    if not names or names[0] not in ARCHITECTURES:
        found = names[0] if names else "(none is named)"
        raise unsupported(f"the architecture {found}, only {', '.join(ARCHITECTURES)}")
    if quant not in _QUANTS:
        message = f"A checkpoint cannot be imported as {quant}. Choose one of {', '.join(_QUANTS)}."
        raise ModelNotFoundError(message, available=list(_QUANTS))
    return ARCHITECTURES[names[0]](checkpoint), Tokenizer(checkpoint)


def _write_tensors(
    writer: gguf.GGUFWriter, tensors: list[Tensor], wanted: Type, report: Report
) -> None:
    types = [_type_for(tensor, wanted) for tensor in tensors]
    sizes = [
        math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        for tensor, kind in zip(tensors, types, strict=True)
    ]
    report("import", done := 0, sum(sizes))
    for tensor, kind, size in zip(tensors, types, sizes, strict=True):
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, kind, size in zip(tensors, types, sizes, strict=True):
        writer.write_tensor_data(gguf.quantize(tensor.read(), kind))
        report("import", done := done + size, sum(sizes))


def _type_for(tensor: Tensor, wanted: Type) -> Type:
    if len(tensor.shape) == 1:  # llama.cpp needs norms and biases in float32.
        return Type.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if tensor.shape[-1] % block_size == 0 else Type.F16
