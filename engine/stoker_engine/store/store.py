"""The model store: what has been downloaded or imported, laid out as docs/models.md describes."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import msgspec

from stoker_engine.store.files import ModelFiles, open_gguf
from stoker_engine.store.names import RepoName, choose_gguf
from stoker_engine.store.report import Report
from stoker_protocol.errors import DownloadError, ModelLoadError, ModelNotFoundError, StokerError

FORMAT_VERSION = 1
_IMPORT_QUANT = "Q8_0"


class _Reference(msgspec.Struct):
    version: int
    files: list[str] = []


class Store:
    """The hub's client and the importer are slow to import, so only a fetch imports them."""

    def __init__(self, home: Path, *, offline: bool) -> None:
        self._root = home / "models"
        self._offline = offline

    def fetch(self, name: str, report: Report) -> ModelFiles:
        if "\0" in name:
            raise ModelNotFoundError("A model's name cannot hold a NUL character")
        path = Path(os.path.expanduser(name)).absolute()
        folder, _, quant = str(path).rpartition(":")
        try:
            if os.path.isdir(path):
                return self._from_folder(path, _IMPORT_QUANT, report)
            if os.path.isdir(folder) and not os.path.exists(path):
                return self._from_folder(Path(folder), quant.upper(), report)
            if os.path.exists(path) or name.lower().endswith(".gguf"):
                return open_gguf(path)
            if repo := RepoName.parse(name):
                return self._from_hub(repo, report)
        except StokerError:
            raise
        except OSError as cause:
            raise DownloadError(f"Cannot store {name} in {self._root}: {cause}") from None
        raise ModelNotFoundError(
            f"There is no model {name!r}. Give a .gguf file, a checkpoint folder, a Hugging Face"
            " `owner/repo[:QUANT]` or a catalogue id."
        )

    def _from_folder(self, source: Path, quant: str, report: Report) -> ModelFiles:
        stats = {file.name: file.stat() for file in sorted(source.iterdir()) if file.is_file()}
        state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        folder = self._root / "local" / _short_hash(str(source.resolve()))
        target = folder / _short_hash(state) / f"imported-{quote(quant, safe='')}.gguf"
        if not target.exists():
            from stoker_engine.store.importer.convert import convert

            with _locked(folder, report):
                if not target.exists():
                    convert(source, target, quant, report)
                for outdated in set(folder.glob("*/")) - {target.parent}:
                    shutil.rmtree(outdated, ignore_errors=True)
        return open_gguf(target)

    def _from_hub(self, name: RepoName, report: Report) -> ModelFiles:
        folder = self._root / "hub" / name.repo.lower()
        if stored := _stored(folder, name):
            return stored
        if self._offline:
            raise ModelNotFoundError(f"{name.repo} is not in the store, and Stoker is offline")
        from stoker_engine.store.hub import Repository

        report("download", 0, 0)
        repository = Repository(name)
        with _locked(folder, report):
            commit = folder / repository.commit
            if chosen := choose_gguf(name, repository.filenames):
                quant, files = chosen
                repository.download(files, commit, report)
            else:
                quant = (name.quant or _IMPORT_QUANT).upper()
                files = [f"imported-{quant}.gguf"]
                if not (commit / files[0]).exists():
                    from stoker_engine.store.importer.convert import convert_repository

                    convert_repository(repository, commit / files[0], quant, report)
            reference = _Reference(FORMAT_VERSION, [f"{commit.name}/{file}" for file in files])
            for alias in {name, replace(name, quant=quant)}:
                partial = _reference_path(folder, alias).with_suffix(".partial")
                partial.write_bytes(msgspec.json.encode(reference))
                partial.replace(_reference_path(folder, alias))
        return open_gguf(commit / files[0])


def _reference_path(folder: Path, name: RepoName) -> Path:
    return folder / f"{quote(name.revision, safe='')}@{(name.quant or '').upper()}.json"


def _stored(folder: Path, name: RepoName) -> ModelFiles | None:
    path = _reference_path(folder, name)
    try:
        reference = msgspec.json.decode(path.read_bytes(), type=_Reference)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    if reference.version > FORMAT_VERSION:
        raise ModelLoadError(f"{path} was written by a newer Stoker. Upgrade to use it.")
    if not reference.files or not all((folder / file).exists() for file in reference.files):
        return None
    return open_gguf(folder / reference.files[0])


@contextmanager
def _locked(folder: Path, report: Report) -> Iterator[None]:
    """Several workers can share a store. The wait for another can be interrupted."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            report("queue", 0, 1)
    try:
        yield
    finally:
        lock.release()


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
