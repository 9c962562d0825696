"""Fetches a model from Hugging Face: it downloads GGUF files, or else imports a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.runtime.logs import log
from stoker_engine.store import disk
from stoker_engine.store.filenames import (
    DEFAULT_IMPORT_QUANT,
    choose_gguf,
    find_repository_projector,
    imported_projector_path,
    offered_quants,
)
from stoker_engine.store.files import ModelFiles, open_gguf
from stoker_engine.store.integrity import HashCache, Integrity
from stoker_engine.store.preview import Preview, copy_header
from stoker_engine.store.references import Reference, RepoFolder
from stoker_protocol.errors import (
    DownloadError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
)
from stoker_protocol.model_names import RepoName
from stoker_protocol.results import StoredModel

if TYPE_CHECKING:
    from stoker_engine.store.hub import Repository
    from stoker_engine.store.importer.convert import ImportEstimate

CONVERT_ADAPTER_ADVICE = "Convert a PEFT adapter with llama.cpp's convert_lora_to_gguf.py."


class RemoteModel:
    """A model that is named by its Hugging Face repository, whether or not it is stored yet."""

    def __init__(self, root: Path, name: RepoName, hash_cache: HashCache, *, offline: bool) -> None:
        self._name = name
        self._repo_folder = RepoFolder(root / name.repo.lower())
        self._hash_cache = hash_cache
        self._offline = offline
        self._import_quant = (name.quant or DEFAULT_IMPORT_QUANT).upper()

    def fetch(
        self, report: ProgressCallback, integrity: Integrity | None, *, may_import: bool = True
    ) -> ModelFiles:
        """An adapter is fetched without `may_import`, since the importer converts only models."""
        stored = self._repo_folder.read_if_complete(self._name)
        reference = stored or self._pull(report, integrity, may_import)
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
        return self._describe_unstored(self._connect(report))

    def stored_files(self) -> tuple[Path, Path | None] | None:
        if stored := self._repo_folder.read_if_complete(self._name):
            return self._repo_folder.paths(stored)[0], self._repo_folder.projector(stored)
        return None

    def preview(self, folder: Path, report: ProgressCallback) -> Preview:
        from stoker_engine.store.hub_cache import CachedRepository

        repository = self._connect(report)
        model = self._describe_unstored(repository)
        _, reference = self._select_files(repository, self._name)
        if reference.imported:
            from stoker_engine.store.importer.convert import preview_repository

            return preview_repository(model, repository, self._import_quant, folder)
        try:
            for name in reference.filenames:
                snapshot = next(self._snapshots_with(repository, [name]), None)
                read = partial((CachedRepository(snapshot) if snapshot else repository).read, name)
                copy_header(name, repository.size(name), read, folder / name)
        except ModelLoadError as error:
            model.load_error = error.message
            return Preview(model)
        projector = folder / reference.projector if reference.projector else None
        return Preview(model, folder / reference.files[0], projector)

    def _describe_unstored(self, repository: "Repository") -> StoredModel:
        _, reference = self._select_files(repository, self._name)
        if reference.imported:
            estimate = _estimate(repository, self._import_quant)
            estimate.require_importable(reference.id)
            size, vision, written = estimate.size, estimate.vision, estimate.disk_space
            groups = [[name] for name in _large_files(repository, estimate)]
            folder = self._repo_folder.checkpoint_folder(reference)
        else:
            size, vision = sum(map(repository.size, reference.filenames)), bool(reference.projector)
            groups = [reference.files, reference.filenames[len(reference.files) :]]
            folder, written = self._commit_folder(reference), 0
        uncached = (group for group in groups if not any(self._snapshots_with(repository, group)))
        remaining = sum(repository.remaining_bytes(group, folder) for group in uncached)
        name = self._repo_folder.listed_id(reference)
        model = StoredModel(name, size, False, remaining, vision=vision)
        model.load_error = disk.lack_of_space(folder, remaining + written, name)
        model.quantizations = reference.offered_quants
        return model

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

    def _connect(self, report: ProgressCallback) -> "Repository":
        """Open the repository on the hub, or else in the Hugging Face cache."""
        if self._offline:
            if cached := self._cached_repository():
                return cached
            if missing := self._repo_folder.missing_from_cache(self._name):
                raise ModelNotFoundError(
                    f"{self._name} was in the Hugging Face cache, but {missing} has been removed,"
                    " and Stoker is offline"
                )
            raise ModelNotFoundError(f"{self._name} is not in the store, and Stoker is offline")
        from stoker_engine.store.hub import HubRepository

        try:
            return HubRepository(self._name, report)
        except DownloadError as error:
            if (cached := self._cached_repository()) is None:
                raise
            log.warning("Using the Hugging Face cache in place of the hub. %s", error.message)
            return cached

    def _cached_repository(self) -> "Repository | None":
        """The repository's snapshot in the Hugging Face cache, if that has this model."""
        from stoker_engine.store.hub_cache import CachedRepository

        if cached := CachedRepository.find(self._name):
            with suppress(ModelNotFoundError):
                _, reference = self._select_files(cached, self._name)
                has_weights = any(name.endswith(".safetensors") for name in cached.filenames)
                has_parts = set(reference.files) <= set(cached.filenames)
                if has_weights if reference.imported else has_parts:
                    return cached
        return None

    def _pull(
        self, report: ProgressCallback, integrity: Integrity | None, may_import: bool
    ) -> Reference:
        if not self._offline:
            report("download", 0, 0)
        repository = self._connect(report)
        listed_name, reference = self._select_files(repository, self._name)
        if reference.imported and not may_import:
            raise ModelLoadError(f"{self._name.repo} has no GGUF file. {CONVERT_ADAPTER_ADVICE}")
        names = self._equivalent_names(repository, listed_name, reference)
        with disk.locked(self._repo_folder.folder, report):
            # Another process may have fetched the model while this one waited for the lock.
            if stored := self._repo_folder.read_if_complete(self._name):
                return stored
            if stored := self._repo_folder.read_if_complete(listed_name):
                if stored.files == reference.files:
                    self._write_references(names, stored)
                    return stored
                # The label keeps meaning the file that is stored, so this one is listed by URL.
                names[0] = replace(self._name, quant=None, file=reference.files[0])
                reference.id = str(names[0])
            if reference.imported:
                self._import(repository, names, reference, report, integrity)
            else:
                self._download(repository, names, reference, report, integrity)
        return reference

    def _select_files(self, repository: "Repository", name: RepoName) -> tuple[RepoName, Reference]:
        """Return the name under which the selected model is listed, and a reference to it."""
        if chosen := choose_gguf(name, repository.filenames):
            quant, files = chosen
            projector = find_repository_projector(files[0], repository.filenames)
        else:
            quant = (name.quant or DEFAULT_IMPORT_QUANT).upper()
            files = [f"imported-{quant}.gguf"]
            projector = imported_projector_path(Path(files[0])).name
        # A file with no quantisation label is labelled by its stem, which may be invalid in an id.
        listed_name = replace(name, quant=quant, file=None)
        if quant is None or RepoName.parse(str(listed_name)) is None:
            listed_name = replace(name, quant=None, file=files[0])
        reference = Reference(str(listed_name), repository.commit, files, projector, not chosen)
        reference.quantizations = offered_quants(repository.filenames)
        return listed_name, reference

    def _equivalent_names(
        self, repository: "Repository", listed_name: RepoName, reference: Reference
    ) -> list[RepoName]:
        """The names that select the same files. All are recorded, so that they work offline."""
        from stoker_engine.store.hub_cache import CachedRepository

        names = [listed_name, self._name]
        if isinstance(repository, CachedRepository):  # On the hub, they might select other files.
            return names
        for quant in (None, listed_name.quant and listed_name.quant.removeprefix("UD-")):
            with suppress(ModelNotFoundError):
                name = replace(self._name, quant=quant, file=None)
                if self._select_files(repository, name)[1].is_same_model(reference):
                    names.append(name)
        return names

    def _write_references(self, names: list[RepoName], reference: Reference) -> None:
        for name in names:
            known = self._repo_folder.read(name)
            if known != reference and not self._repo_folder.read_if_complete(name):
                self._repo_folder.write(name, reference)

    def _snapshots_with(self, repository: "Repository", files: list[str]) -> Iterator[Path]:
        """The Hugging Face cache's snapshots that have all these files, judging by metadata.

        An older commit's snapshot counts if the files have not changed since.
        """
        from stoker_engine.store.hub_cache import listed_sha256, snapshots

        def has(snapshot: Path, name: str) -> bool:
            if not os.access(path := snapshot / name, os.R_OK):
                return False
            is_current = snapshot.name == repository.commit or (
                (listed_sha256(path) or "") == repository.sha256(name)
            )
            return is_current and path.stat().st_size == repository.size(name)

        return (each for each in snapshots(self._name.repo) if all(has(each, f) for f in files))

    def _find_cached(
        self, repository: "Repository", files: list[str], folder: Path, report: ProgressCallback
    ) -> Path | None:
        """A snapshot whose copies of these files are intact, unless `folder` already has them."""

        def is_intact(snapshot: Path, name: str) -> bool:
            expected = repository.sha256(name)
            if expected and expected != self._hash_cache.sha256(snapshot / name, report):
                log.warning("Ignoring %s, which does not match the hub's hash", snapshot / name)
                return False
            return True

        if not all((folder / name).exists() for name in files):
            for snapshot in self._snapshots_with(repository, files):
                if all(is_intact(snapshot, name) for name in files):
                    for name in files:
                        disk.remove(folder / name)  # An unfinished download is no longer needed.
                    return snapshot
        return None

    def _download(
        self,
        repository: "Repository",
        names: list[RepoName],
        reference: Reference,
        report: ProgressCallback,
        integrity: Integrity | None,
    ) -> None:
        folder, missing = self._commit_folder(reference), []
        # The parts of a split model are found by their names, so they must share a folder.
        if snapshot := self._find_cached(repository, reference.files, folder, report):
            reference.cached_model, integrity = str(snapshot), None  # `fetch` checks it.
        else:
            missing += reference.files
        if projector := reference.projector:
            if snapshot := self._find_cached(repository, [projector], folder, report):
                reference.cached_projector = str(snapshot)
            else:
                missing.append(projector)
        reference.download_size = sum(map(repository.size, missing))
        self._write_references(names, reference)
        repository.download(missing, folder, report, integrity, self._hash_cache.record_download)

    def _import(
        self,
        repository: "Repository",
        names: list[RepoName],
        reference: Reference,
        report: ProgressCallback,
        integrity: Integrity | None,
    ) -> None:
        from stoker_engine.store.importer.convert import convert_repository

        estimate = _estimate(repository, self._import_quant)
        if estimate.weights:
            reference.source_sha256 = repository.sha256(estimate.weights[0])
        if integrity:
            _check_checkpoint_integrity(reference, integrity)
        if (target := self._repo_folder.paths(reference)[0]).exists():
            self._write_references(names, reference)
            return  # The same commit was imported under another revision name.
        folder = self._repo_folder.checkpoint_folder(reference)
        cached = {
            name: snapshot / name
            for name in estimate.weights
            if (snapshot := self._find_cached(repository, [name], folder, report))
        }
        missing = [name for name in _large_files(repository, estimate) if name not in cached]
        reference.download_size = sum(map(repository.size, missing))
        self._write_references(names, reference)
        disk.remove(target)  # Free the space that an interrupted import has taken.
        needed = repository.remaining_bytes(missing, folder) + estimate.disk_space
        disk.require_space(target.parent, needed, reference.id)
        try:
            convert_repository(repository, cached, target, self._import_quant, report)
        except (ModelLoadError, ModelNotFoundError):  # A retry would fail in the same way.
            self._repo_folder.remove(reference)
            raise

    def _commit_folder(self, reference: Reference) -> Path:
        return self._repo_folder.folder / reference.commit


def _estimate(repository: "Repository", quant: str) -> "ImportEstimate":
    from stoker_engine.store.importer.convert import estimate_repository

    return estimate_repository(repository, quant)


def _large_files(repository: "Repository", estimate: "ImportEstimate") -> list[str]:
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
