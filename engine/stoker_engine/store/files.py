"""Finds a GGUF model's files and checks that they are GGUF."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stoker_protocol.errors import ModelLoadError, ModelNotFoundError
from stoker_protocol.options import LoraAdapter
from stoker_protocol.results import StoredModel

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HEAD_BYTES, _SAMPLE_BYTES, _SAMPLE_COUNT = 2**20, 2**15, 64

FileState = tuple[int, ...]
"""Size, mtime, ctime and inode."""


class AdapterFile(NamedTuple):
    """A LoRA adapter's resolved path, and its scale."""

    path: Path
    scale: float


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, with links resolved. Equal instances are the same model."""

    paths: tuple[Path, ...]
    projector: Path | None
    states: tuple[FileState, ...] = field(compare=False)
    """The state of each of `all_paths` when the files were opened."""
    sampled_digest: str = field(compare=False)
    """The digest as version 0.1.0 computed it, from samples of the files."""
    digest: str = ""
    """The digest of the files' whole content. `Store.fetch` sets this and the fields below."""
    id: str = field(default="", compare=False)
    """The name under which the store lists or describes the model."""
    aliases: frozenset[str] = field(default=frozenset(), compare=False)
    """The canonical names that resolve to the model."""
    adapters: tuple[AdapterFile, ...] = ()
    requested_adapters: tuple[LoraAdapter, ...] = field(default=(), compare=False)
    """The adapters under the names by which they were looked up."""
    draft: "ModelFiles | None" = field(default=None, compare=False)
    """The draft model. It changes no answer, so it is no part of the digest."""

    @property
    def all_paths(self) -> tuple[Path, ...]:
        projector = [self.projector] if self.projector else []
        return (*self.paths, *projector, *(each.path for each in self.adapters))

    @property
    def paths_with_draft(self) -> tuple[Path, ...]:
        return self.all_paths + (self.draft.paths if self.draft else ())

    def has_digest(self, digest: str) -> bool:
        """Whether a generation that began under this digest may resume on these files."""
        return digest == self.digest or (digest == self.sampled_digest and not self.adapters)

    def are_unchanged(self) -> bool:
        try:
            same = tuple(map(file_state, self.all_paths)) == self.states
            return same and (not self.draft or self.draft.are_unchanged())
        except OSError:
            return False

    def were_edited_in_place(self) -> bool:
        """Whether a file has changed but kept its inode.

        A loaded model memory-maps its files, so such an edit changes it. Replacing a file does not.
        """
        if self.draft and self.draft.were_edited_in_place():
            return True
        with suppress(OSError):
            pairs = zip(map(file_state, self.all_paths), self.states, strict=True)
            return any(new != old and new[-1] == old[-1] for new, old in pairs)
        return False


def file_state(path: Path) -> FileState:
    """A value that changes with the content. A program can restore the mtime, but not the ctime."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def split_names(name: str) -> list[str]:
    """The names of all parts of a split model, given any one. An unsplit model has one name."""
    if (split := SPLIT_SUFFIX.search(name)) is None or int(split[2]) == 0:
        return [name]
    return [SPLIT_SUFFIX.sub(f"-{i + 1:05d}-of-{split[2]}", name) for i in range(int(split[2]))]


def open_gguf(path: Path, projector: Path | None = None) -> ModelFiles:
    """Find all parts of a model, and check that each exists and is a GGUF file."""
    paths = tuple(path.with_name(name) for name in split_names(path.name))
    all_paths = (*paths, projector) if projector else paths
    samples, states = hashlib.sha256(), []
    for number, part in enumerate(all_paths, 1):
        try:
            states.append(file_state(part))
            samples.update(_read_samples(part))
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


def _read_samples(path: Path) -> bytes:
    """Check that a file is GGUF, and return its size, its start and evenly spaced blocks."""
    size = path.stat().st_size
    if not path.is_file():
        raise ModelLoadError(f"{path} is not a GGUF file: it is not a regular file")
    with path.open("rb") as file:
        blocks = [size.to_bytes(8), file.read(_HEAD_BYTES)]
        if not blocks[1].startswith(b"GGUF"):
            what = f"it starts with {blocks[1][:16]!r}" if size else "it is empty"
            raise ModelLoadError(f"{path} is not a GGUF file: {what}")
        if size > _HEAD_BYTES:
            for i in range(1, _SAMPLE_COUNT + 1):
                file.seek(_HEAD_BYTES + (size - _HEAD_BYTES) * i // _SAMPLE_COUNT - _SAMPLE_BYTES)
                blocks.append(file.read(_SAMPLE_BYTES))
    return b"".join(blocks)
