"""Reads the Hugging Face cache, which other programs own. Nothing here writes to it."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from stoker_protocol.errors import DownloadError
from stoker_protocol.model_names import RepoName


class CachedRepository:
    """One commit's snapshot in the cache, which replaces the hub when that cannot be used.

    A snapshot has only those of the repository's files that have been downloaded.
    """

    def __init__(self, snapshot: Path) -> None:
        self._snapshot, self.commit = snapshot, snapshot.name
        files = filter(os.path.isfile, snapshot.rglob("*"))
        self.filenames = sorted(each.relative_to(snapshot).as_posix() for each in files)

    @classmethod
    def find(cls, name: RepoName) -> "CachedRepository | None":
        for folder in _repository_folders(name.repo):
            commit = name.revision
            with suppress(OSError, ValueError):
                commit = (folder / "refs" / name.revision).read_text().strip()
            if re.fullmatch(r"\w+", commit) and os.path.isdir(folder / "snapshots" / commit):
                return cls(folder / "snapshots" / commit)
        return None

    def existing(self, *filenames: str) -> list[str]:
        return [name for name in filenames if name in self.filenames]

    def size(self, filename: str) -> int:
        return (self._snapshot / filename).stat().st_size

    def sha256(self, filename: str) -> str | None:
        return listed_sha256(self._snapshot / filename)

    def read(self, filename: str, start: int, count: int) -> bytes:
        with (self._snapshot / filename).open("rb") as file:
            file.seek(start)
            return file.read(count)

    def remaining_bytes(self, filenames: list[str], folder: Path) -> int:
        return 0

    def download(self, filenames: list[str], folder: Path, *_: object) -> None:
        """An intact file is used where it is, so a file that is asked for here is damaged."""
        if missing := [name for name in filenames if not (folder / name).exists()]:
            raise DownloadError(
                f"{self._snapshot / missing[0]} in the Hugging Face cache is damaged, and Stoker"
                " is offline or cannot reach the hub"
            )

    def download_small(self, filenames: list[str], folder: Path) -> None:
        for name in filenames:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._snapshot / name, folder / name)


def snapshots(repo: str) -> list[Path]:
    """The folders that hold the cached files of each of a repository's commits."""
    return sorted(
        each for folder in _repository_folders(repo) for each in folder.glob("snapshots/*/")
    )


def listed_sha256(path: Path) -> str | None:
    """The hub's hash of a snapshot's file, which is the name of the blob that it links to."""
    blob = path.readlink().name if path.is_symlink() else ""
    return blob if re.fullmatch("[0-9a-f]{64}", blob) else None


def _repository_folders(repo: str) -> list[Path]:
    """The cache names a folder as its user spelled the repository, in any letter case."""
    cache, wanted = Path(constants.HF_HUB_CACHE).absolute(), f"models--{repo.replace('/', '--')}"
    try:
        return sorted(each for each in cache.iterdir() if each.name.lower() == wanted.lower())
    except OSError:
        return []
