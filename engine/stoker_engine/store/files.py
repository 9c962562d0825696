"""Finds a GGUF model's files and checks that they are GGUF."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stoker_protocol.errors import ModelLoadError, ModelNotFoundError
from stoker_protocol.results import StoredModel

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HEAD, _SAMPLE, _SAMPLES = 2**20, 2**15, 64

FileState = tuple[int, ...]
"""Size, mtime, ctime and inode."""


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, with links resolved. Two that are equal are the same model."""

    paths: tuple[Path, ...]
    projector: Path | None
    states: tuple[FileState, ...] = field(compare=False)
    """Those of `loaded`, from when they were opened."""
    sampled_digest: str = field(compare=False)
    """The digest as version 0.1.0 computed it, from samples of the files."""
    digest: str = ""
    """Of all of their content. `Store.fetch` fills it in, and the fields that follow."""
    id: str = field(default="", compare=False)
    """The name under which the store lists or describes it."""
    aliases: frozenset[str] = field(default=frozenset(), compare=False)
    """The canonical names that mean it."""

    @property
    def loaded(self) -> tuple[Path, ...]:
        return (*self.paths, self.projector) if self.projector else self.paths

    def has_digest(self, digest: str) -> bool:
        """Whether a generation that began under this digest may resume on these files."""
        return digest in (self.digest, self.sampled_digest)

    def are_unchanged(self) -> bool:
        try:
            return tuple(map(file_state, self.loaded)) == self.states
        except OSError:
            return False

    def were_edited_in_place(self) -> bool:
        """A loaded model maps its files, so it outlasts their replacement but not such an edit."""
        with suppress(OSError):
            pairs = zip(map(file_state, self.loaded), self.states, strict=True)
            return any(now != then and now[-1] == then[-1] for now, then in pairs)
        return False


def file_state(path: Path) -> FileState:
    """Changes whenever the content does. A program can restore the mtime, but not the ctime."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def split_names(name: str) -> list[str]:
    """The names of all parts of a split model, given any one. Otherwise just the name."""
    if (split := SPLIT.search(name)) is None or int(split[2]) == 0:
        return [name]
    return [SPLIT.sub(f"-{i + 1:05d}-of-{split[2]}", name) for i in range(int(split[2]))]


def open_gguf(path: Path, projector: Path | None = None) -> ModelFiles:
    paths = tuple(path.with_name(name) for name in split_names(path.name))
    loaded = (*paths, projector) if projector else paths
    samples, states = hashlib.sha256(), []
    for number, part in enumerate(loaded, 1):
        try:
            states.append(file_state(part))
            samples.update(_sample(part))
        except FileNotFoundError:
            which = f"Part {number} of {len(paths)} of the" if len(paths) > 1 else "The"
            what = "The projector" if part == projector else f"{which} model"
            raise ModelNotFoundError(f"{what} file does not exist: {part}") from None
        except OSError as cause:
            raise ModelLoadError(f"Cannot read {part}: {cause.strerror}") from None
    paths, projector = tuple(map(Path.resolve, paths)), projector and projector.resolve()
    return ModelFiles(paths, projector, tuple(states), samples.hexdigest())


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
    """The size, the start and evenly spaced blocks of a file that must be GGUF."""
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
