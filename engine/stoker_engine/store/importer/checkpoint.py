"""Reads a checkpoint folder: its JSON files, and its safetensors weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker_protocol.errors import ModelLoadError

T = TypeVar("T")
Array = NDArray[np.float32]

INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def unsupported(what: str) -> ModelLoadError:
    return ModelLoadError(f"Stoker cannot import {what}. Use a GGUF file of this model instead.")


class _SafetensorsEntry(msgspec.Struct):
    """One tensor's entry in the header of a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _SafetensorsIndex(msgspec.Struct):
    """The index that maps each tensor of a sharded checkpoint to its file."""

    weight_map: dict[str, str]


@dataclass(frozen=True)
class CheckpointTensor:
    """The location and type of a tensor in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Array:
        raw = np.fromfile(self.path, _DTYPES[self.dtype], math.prod(self.shape), offset=self.offset)
        if self.dtype == "BF16":  # numpy lacks the type, which is the top half of a float32.
            widened = raw.astype(np.uint32)
            widened <<= 16
            return widened.view(np.float32).reshape(self.shape)
        return raw.astype(np.float32, copy=False).reshape(self.shape)


class Checkpoint:
    """A folder in Hugging Face's checkpoint format."""

    def __init__(self, folder: Path, cached_weights: dict[str, Path] | None = None) -> None:
        """`cached_weights` gives the paths of weight files that are in the Hugging Face cache."""
        self.folder = folder
        self._cached_weights = cached_weights or {}

    def has(self, name: str) -> bool:
        return self._path(name).is_file()

    def read(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Parse a JSON file. A missing file is an error unless there is a `default`."""
        if not self.has(name):
            if default is not None:
                return default
            raise unsupported(f"a checkpoint that has no {name}")
        try:
            return msgspec.convert(json.loads((self.folder / name).read_bytes()), kind)
        except (ValueError, msgspec.ValidationError) as cause:
            raise ModelLoadError(f"Cannot read the checkpoint's {name}: {cause}") from None

    def weight_files(self) -> list[str]:
        if not self.has(INDEX):
            return ["model.safetensors"]
        return sorted(set(self.read(INDEX, _SafetensorsIndex).weight_map.values()))

    def tensors(self) -> dict[str, CheckpointTensor]:
        found: dict[str, CheckpointTensor] = {}
        for name in self.weight_files():
            if not self.has(name):
                raise unsupported(f"a checkpoint that has no {name}")
            found |= _list_tensors(self._path(name))
        return found

    def _path(self, name: str) -> Path:
        return self._cached_weights.get(name, self.folder / name)


def _list_tensors(path: Path) -> dict[str, CheckpointTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise ModelLoadError(f"{path} is truncated, or is not a safetensors file")
        try:
            header = msgspec.json.decode(file.read(start - 8), type=dict[str, Any])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _SafetensorsEntry])
        except msgspec.DecodeError as cause:
            raise ModelLoadError(f"{path} is not a safetensors file: {cause}") from None
    # Older checkpoints include `position_ids`, which is a constant buffer and not a weight.
    entries = {name: each for name, each in entries.items() if not name.endswith(".position_ids")}
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise unsupported(f"weights of the type {entry.dtype} ({name})")
        if start + entry.data_offsets[1] > size:
            raise ModelLoadError(f"{path} is truncated: it ends before {name} does")
    return {
        name: CheckpointTensor(path, start + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries.items()
    }
