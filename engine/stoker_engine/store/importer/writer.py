"""Writes GGUF files one tensor at a time, and defines what an architecture must provide."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter

from stoker_engine.backend.quantizer import quantize
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store.disk import sync_and_rename, unquantised_path
from stoker_engine.store.importer.checkpoint import Array, Checkpoint
from stoker_engine.store.preview import extend_sparsely


@dataclass(frozen=True)
class OutputTensor:
    """A tensor to write. It is read only when written, so that one is in memory at a time."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    keep_float32: bool = False
    """llama.cpp adds or convolves this tensor, which it cannot do with a quantised one."""


class GgufContents(Protocol):
    """The metadata and tensors of one GGUF file."""

    gguf_name: str

    def write_metadata(self, writer: GGUFWriter) -> None: ...

    def tensors(self) -> Iterator[OutputTensor]: ...


class Architecture(GgufContents, Protocol):
    """The converter for one model architecture."""

    projector: GgufContents | None

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Read the config, and refuse what cannot be converted. The weights may not exist yet."""


class GgufOutput:
    """One GGUF file to write, with the type chosen for each tensor."""

    def __init__(self, path: Path, contents: GgufContents, quant: str) -> None:
        self.path, self.partial = path, path.with_suffix(".partial")
        self._contents, self._quant = contents, quant
        self._tensors = [(each, _type_for(each, Type[quant])) for each in contents.tensors()]
        self.size = sum(_size_of(tensor, kind) for tensor, kind in self._tensors)

    def write_partial(self) -> Generator[int, None, None]:
        """Write the file under its temporary name, and yield each tensor's size once written."""
        with self._begin(self.partial, self._quant) as writer:
            for tensor, kind in self._tensors:
                writer.write_tensor_data(gguf.quantize(tensor.read(), kind))
                yield _size_of(tensor, kind)

    def write_preview(self, label: str | None = None) -> None:
        """Write the file without reading any tensor. `label` replaces its quantisation's name."""
        with self._begin(self.path, label or self._quant) as writer:
            padded = partial(GGUFWriter.ggml_pad, n=writer.data_alignment)
        sizes = [self.path.stat().st_size, *(_size_of(*each) for each in self._tensors)]
        extend_sparsely(self.path, sum(map(padded, sizes)))

    @contextmanager
    def _begin(self, path: Path, quant: str) -> Iterator[GGUFWriter]:
        """Write the header."""
        file_type = "ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(gguf.GGUFWriter(path, self._contents.gguf_name)) as writer:
            writer.add_file_type(gguf.LlamaFileType[file_type])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            self._contents.write_metadata(writer)
            for tensor, kind in self._tensors:
                size = _size_of(tensor, kind)
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            yield writer


class KQuantOutput:
    """A GGUF file that is first written unquantised, and then quantised by llama.cpp."""

    def __init__(self, unquantised: GgufOutput, quant: str) -> None:
        self.path, self.partial = unquantised.path, unquantised.partial
        self._unquantised, self._quant = unquantised, quant
        self.size = 2 * unquantised.size
        """For progress, the unquantised bytes count once when written and once when read."""

    def write_partial(self) -> Generator[int, None, None]:
        source, size, done = unquantised_path(self.path), self._unquantised.size, 0
        try:
            yield from self._unquantised.write_partial()
            self.partial.replace(source)
            with closing(quantize(source, self.partial, self._quant)) as fractions:
                for fraction in fractions:
                    yield (step := int(fraction * size) - done)
                    done += step
        finally:
            source.unlink(missing_ok=True)


def write_all(outputs: Sequence[GgufOutput | KQuantOutput], report: ProgressCallback) -> None:
    """Write all files and then rename them in order, so that if the last exists, all do."""
    total = sum(output.size for output in outputs)
    report("import", done := 0, total)
    try:
        for output in outputs:
            with closing(output.write_partial()) as sizes:
                for size in sizes:
                    report("import", done := done + size, total)
        for output in outputs:
            sync_and_rename(output.partial, output.path)
    finally:
        failed = not outputs[-1].path.exists()
        for output in outputs:
            output.partial.unlink(missing_ok=True)
            if failed:
                output.path.unlink(missing_ok=True)


def _type_for(tensor: OutputTensor, wanted: Type) -> Type:
    # llama.cpp needs the one-dimensional tensors, which are norms and biases, in float32.
    if tensor.keep_float32 or len(tensor.shape) == 1:
        return Type.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if tensor.shape[-1] % block_size == 0 else Type.F16


def _size_of(tensor: OutputTensor, kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
