"""Fetches a model from Hugging Face: it downloads GGUF files, or else imports a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store import disk
from stoker_engine.store.filenames import (
    DEFAULT_IMPORT_QUANT,
    choose_gguf,
    find_repository_projector,
    imported_projector_path,
)
from stoker_engine.store.files import ModelFiles, open_gguf
from stoker_engine.store.integrity import HashCache, Integrity
from stoker_engine.store.references import Reference, RepoFolder
from stoker_protocol.errors import InvalidRequestError, ModelLoadError, ModelNotFoundError
from stoker_protocol.model_names import RepoName
from stoker_protocol.results import StoredModel

if TYPE_CHECKING:
    from stoker_engine.store.hub import HubRepository
    from stoker_engine.store.importer.convert import ImportEstimate


class RemoteModel:
    """A model that is named by its Hugging Face repository, whether or not it is stored yet."""

    def __init__(self, root: Path, name: RepoName, hash_cache: HashCache, *, offline: bool) -> None:
        self._name = name
        self._repo_folder = RepoFolder(root / name.repo.lower())
        self._hash_cache = hash_cache
        self._offline = offline

    def fetch(self, report: ProgressCallback, integrity: Integrity | None) -> ModelFiles:
        reference = self._repo_folder.read_if_complete(self._name) or self._pull(report, integrity)
        if integrity and reference.imported:
            _check_checkpoint_integrity(reference, integrity)
            integrity = None
        first = self._repo_folder.paths(reference)[0]
        files = open_gguf(first, self._repo_folder.projector(reference))
        digest = self._hash_cache.digest(files.all_paths, integrity, report)
        return replace(files, digest=digest, id=self._repo_folder.listed_id(reference))

    def aliases(self) -> set[str]:
        reference = self._repo_folder.read(self._name)
        return self._repo_folder.aliases(reference) if reference else set()

    def describe(self, report: ProgressCallback) -> StoredModel:
        if stored := self._repo_folder.read_if_complete(self._name):
            return self._repo_folder.describe(stored)
        repository = self._connect(report)
        quant, reference = self._select_files(repository, self._name)
        if reference.imported:
            estimate = _estimate(repository, quant)
            estimate.require_importable(reference.id)
            size, vision = estimate.size, estimate.vision
            remaining = self._remaining_checkpoint_bytes(repository, reference, estimate)
        else:
            size, vision = sum(map(repository.size, reference.filenames)), bool(reference.projector)
            remaining = repository.remaining_bytes(
                reference.filenames, self._commit_folder(reference)
            )
        name = self._repo_folder.listed_id(reference)
        return StoredModel(name, size, False, remaining, vision=vision)

    def delete(self, report: ProgressCallback) -> None:
        if self._repo_folder.folder.exists():
            with disk.locked(self._repo_folder.folder, report):
                if reference := self._repo_folder.read(self._name):
                    self._repo_folder.remove(reference)
                    folder = self._commit_folder(reference)
                    self._hash_cache.forget(folder / each for each in reference.filenames)
                    return
        others = sorted(model.id for model in self._repo_folder.list_models())
        hint = f". It has: {', '.join(others)}" if others else ""
        raise ModelNotFoundError(f"{self._name} is not in the store{hint}", available=others)

    def _connect(self, report: ProgressCallback) -> "HubRepository":
        if self._offline:
            raise ModelNotFoundError(f"{self._name} is not in the store, and Stoker is offline")
        from stoker_engine.store.hub import HubRepository

        return HubRepository(self._name, report)

    def _pull(self, report: ProgressCallback, integrity: Integrity | None) -> Reference:
        if not self._offline:
            report("download", 0, 0)
        repository = self._connect(report)
        quant, reference = self._select_files(repository, self._name)
        names = [replace(self._name, quant=quant)]
        unqualified = replace(self._name, quant=None)
        if self._select_files(repository, unqualified)[0] == quant:
            names.append(unqualified)
        with disk.locked(self._repo_folder.folder, report):
            # Another process may have fetched the model while this one waited for the lock.
            if stored := self._repo_folder.read_if_complete(names[0]):
                self._write_references(names, stored)
                return stored
            if reference.imported:
                self._import(repository, names, reference, quant, report, integrity)
            else:
                self._download(repository, names, reference, report, integrity)
        return reference

    def _select_files(self, repository: "HubRepository", name: RepoName) -> tuple[str, Reference]:
        """Return the quantisation that a name selects, and a reference to its files."""
        if chosen := choose_gguf(name, repository.filenames):
            quant, files = chosen
            projector = find_repository_projector(files[0], repository.filenames)
        else:
            quant = (name.quant or DEFAULT_IMPORT_QUANT).upper()
            files = [f"imported-{quant}.gguf"]
            projector = imported_projector_path(Path(files[0])).name
        # A file with no quantisation label is labelled by its stem, which may be invalid in an id.
        model_id = RepoName.parse(str(replace(name, quant=quant))) or name
        return quant, Reference(str(model_id), repository.commit, files, projector, not chosen)

    def _write_references(self, names: list[RepoName], reference: Reference) -> None:
        for name in names:
            if not self._repo_folder.read_if_complete(name):
                self._repo_folder.write(name, reference)

    def _download(
        self,
        repository: "HubRepository",
        names: list[RepoName],
        reference: Reference,
        report: ProgressCallback,
        integrity: Integrity | None,
    ) -> None:
        reference.download_size = sum(map(repository.size, reference.filenames))
        self._write_references(names, reference)
        folder = self._commit_folder(reference)
        repository.download(
            reference.filenames, folder, report, integrity, self._hash_cache.record_download
        )

    def _import(
        self,
        repository: "HubRepository",
        names: list[RepoName],
        reference: Reference,
        quant: str,
        report: ProgressCallback,
        integrity: Integrity | None,
    ) -> None:
        from stoker_engine.store.importer.convert import convert_repository

        estimate = _estimate(repository, quant)
        if estimate.weights:
            reference.source_sha256 = repository.sha256(estimate.weights[0])
        if integrity:
            _check_checkpoint_integrity(reference, integrity)
        reference.download_size = sum(map(repository.size, _large_files(repository, estimate)))
        self._write_references(names, reference)
        if (target := self._repo_folder.paths(reference)[0]).exists():
            return  # The same commit was imported under another revision name.
        disk.remove(target)  # Free the space that an interrupted import has taken.
        needed = self._remaining_checkpoint_bytes(repository, reference, estimate) + estimate.size
        disk.require_space(target.parent, needed, reference.id)
        try:
            convert_repository(repository, target, quant, report)
        except (ModelLoadError, ModelNotFoundError):  # A retry would fail in the same way.
            self._repo_folder.remove(reference)
            raise

    def _remaining_checkpoint_bytes(
        self, repository: "HubRepository", reference: Reference, estimate: "ImportEstimate"
    ) -> int:
        large = _large_files(repository, estimate)
        return repository.remaining_bytes(large, self._repo_folder.checkpoint_folder(reference))

    def _commit_folder(self, reference: Reference) -> Path:
        return self._repo_folder.folder / reference.commit


def _estimate(repository: "HubRepository", quant: str) -> "ImportEstimate":
    from stoker_engine.store.importer.convert import estimate_repository

    return estimate_repository(repository, quant)


def _large_files(repository: "HubRepository", estimate: "ImportEstimate") -> list[str]:
    return [*estimate.weights, *repository.existing("tokenizer.json")]


def _check_checkpoint_integrity(reference: Reference, integrity: Integrity) -> None:
    """Compare `integrity` with the hub's hash of the first weights file.

    The download is verified against that hash. The file itself is deleted after the import.
    """
    if integrity.algorithm != "sha256":
        message = f"{reference.id} is a checkpoint on the hub, so its integrity must be a SHA-256"
        raise InvalidRequestError(message)
    if reference.source_sha256 is None:
        message = f"integrity cannot be checked: the hub has no SHA-256 for {reference.id}"
        raise InvalidRequestError(message)
    integrity.require(reference.source_sha256, f"The first safetensors file of {reference.id}")
