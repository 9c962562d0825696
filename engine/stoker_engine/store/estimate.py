"""What importing a checkpoint would read and write, told without its weights."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
from msgspec import Struct

from stoker_engine.store.hub import Repository
from stoker_engine.store.importer.checkpoint import INDEX, Checkpoint
from stoker_protocol.errors import ModelLoadError, ModelNotFoundError

_WIDTHS = {"float16": 2, "bfloat16": 2}


class _Config(Struct):
    dtype: str | None = None
    torch_dtype: str | None = None
    vision_config: object = None


@dataclass(frozen=True)
class Estimate:
    weights: list[str]
    """The safetensors files that exist, in order."""
    size: int
    """Of the import. It is 0 where there are no weights, or no such quantisation."""
    vision: bool

    def require_importable(self, name: str) -> None:
        if not self.weights:
            raise ModelLoadError(f"{name} is no checkpoint: it has no safetensors weights")
        if not self.size:
            raise ModelNotFoundError(f"{name} names a type that no checkpoint can be imported as")


def estimate_folder(folder: Path, quant: str) -> Estimate:
    checkpoint = Checkpoint(folder)
    weights = filter(checkpoint.has, checkpoint.weight_files())
    return _estimate(checkpoint, {name: (folder / name).stat().st_size for name in weights}, quant)


def estimate_repository(repository: Repository, quant: str) -> Estimate:
    with TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder))
        repository.download_small(repository.among("config.json", INDEX), Path(folder))
        weights = repository.among(*checkpoint.weight_files())
        return _estimate(checkpoint, {name: repository.size(name) for name in weights}, quant)


def _estimate(checkpoint: Checkpoint, sizes: dict[str, int], quant: str) -> Estimate:
    config = checkpoint.read("config.json", _Config, _Config())
    parameters = sum(sizes.values()) // _WIDTHS.get(config.dtype or config.torch_dtype or "", 4)
    kind = gguf.GGMLQuantizationType.__members__.get(quant)
    block, block_bytes = (1, 0) if kind is None else gguf.GGML_QUANT_SIZES[kind]
    return Estimate(list(sizes), parameters * block_bytes // block, bool(config.vision_config))
