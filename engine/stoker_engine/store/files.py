"""Finds a GGUF model's files, checks that they are GGUF, and gives their content a digest."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stoker_protocol.errors import ModelLoadError, ModelNotFoundError
from stoker_protocol.inventory import StoredModel

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HEAD, _SAMPLE, _SAMPLES = 2**20, 2**15, 64


@dataclass(frozen=True)
class ModelFiles:
    paths: tuple[Path, ...]
    digest: str
    modified: tuple[int, ...] = field(compare=False)
    projector: Path | None = None


def split_names(name: str) -> list[str]:
    """The names of all parts of a split model, given any one. Otherwise just the name."""
    if (split := SPLIT.search(name)) is None or int(split[2]) == 0:
        return [name]
    return [SPLIT.sub(f"-{i + 1:05d}-of-{split[2]}", name) for i in range(int(split[2]))]


def open_gguf(path: Path, projector: Path | None = None) -> ModelFiles:
    paths = tuple(path.with_name(name) for name in split_names(path.name))
    loaded = (*paths, projector) if projector else paths
    digest = hashlib.sha256()
    for number, part in enumerate(loaded, 1):
        try:
            digest.update(_sample(part))
        except FileNotFoundError:
            which = f"Part {number} of {len(paths)} of the" if len(paths) > 1 else "The"
            what = "The projector" if part == projector else f"{which} model"
            raise ModelNotFoundError(f"{what} file does not exist: {part}") from None
        except OSError as cause:
            raise ModelLoadError(f"Cannot read {part}: {cause.strerror}") from None
    modified = tuple(part.stat().st_mtime_ns for part in loaded)
    return ModelFiles(paths, digest.hexdigest(), modified, projector)


def describe_files(name: str, paths: Sequence[Path], projector: Path | None) -> StoredModel:
    stats = [path.stat() for path in (*paths, projector) if path]
    return StoredModel(
        id=name,
        size=sum(stat.st_size for stat in stats),
        stored=True,
        download_size=0,
        path=str(paths[0]),
        modified=int(max(stat.st_mtime for stat in stats)),
        vision=projector is not None,
    )


def _sample(path: Path) -> bytes:
    """The size, the start and evenly spaced blocks: enough to tell fine-tunes apart in 3 MB."""
    size = path.stat().st_size
    if not path.is_file():
        raise ModelLoadError(f"{path} is not a GGUF file: it is not a regular file")
    with path.open("rb") as file:
        blocks = [size.to_bytes(8), file.read(_HEAD)]
        if not blocks[1].startswith(b"GGUF"):
            what = f"it starts with {blocks[1][:16]!r}" if size else "it is empty"
            raise ModelLoadError(f"{path} is not a GGUF file: {what}")
        if size > _HEAD:
            for i in range(1, _SAMPLES + 1):
                file.seek(_HEAD + (size - _HEAD) * i // _SAMPLES - _SAMPLE)
                blocks.append(file.read(_SAMPLE))
    return b"".join(blocks)
