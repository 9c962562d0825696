"""A model on Hugging Face: downloaded, or imported where the repository has no GGUF file."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store import disk
from stoker_engine.store.filenames import (
    IMPORT_QUANT,
    choose_gguf,
    own_projector,
    projector_in_repository,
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
    def __init__(self, root: Path, name: RepoName, verifier: HashCache, *, offline: bool) -> None:
        self._name = name
        self._references = RepoFolder(root / name.repo.lower())
        self._verifier = verifier
        self._offline = offline

    def fetch(self, report: ProgressCallback, integrity: Integrity | None) -> ModelFiles:
        reference = self._references.stored(self._name) or self._pull(report, integrity)
        if integrity and reference.imported:
            _check_source(reference, integrity)
            integrity = None
        first = self._references.paths(reference)[0]
        files = open_gguf(first, self._references.projector(reference))
        digest = self._verifier.digest(files.loaded, integrity, report)
        return replace(files, digest=digest, id=self._references.listed_id(reference))

    def aliases(self) -> set[str]:
        reference = self._references.read(self._name)
        return self._references.aliases(reference) if reference else set()

    def describe(self, report: ProgressCallback) -> StoredModel:
        if stored := self._references.stored(self._name):
            return self._references.describe(stored)
        repository = self._connect(report)
        quant, reference = self._choose(repository, self._name)
        if reference.imported:
            estimate = _estimate(repository, quant)
            estimate.require_importable(reference.id)
            size, vision = estimate.size, estimate.vision
            remaining = self._remaining_of_checkpoint(repository, reference, estimate)
        else:
            size, vision = sum(map(repository.size, reference.filenames)), bool(reference.projector)
            remaining = repository.remaining(reference.filenames, self._commit_folder(reference))
        name = self._references.listed_id(reference)
        return StoredModel(name, size, False, remaining, vision=vision)

    def delete(self, report: ProgressCallback) -> None:
        if self._references.folder.exists():
            with disk.locked(self._references.folder, report):
                if reference := self._references.read(self._name):
                    self._references.remove(reference)
                    folder = self._commit_folder(reference)
                    self._verifier.forget(folder / each for each in reference.filenames)
                    return
        others = sorted(model.id for model in self._references.inventory())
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
        quant, reference = self._choose(repository, self._name)
        names = [replace(self._name, quant=quant)]
        if self._choose(repository, bare := replace(self._name, quant=None))[0] == quant:
            names.append(bare)
        with disk.locked(self._references.folder, report):
            if stored := self._references.stored(names[0]):  # As when another process was first.
                self._record(names, stored)
                return stored
            if reference.imported:
                self._import(repository, names, reference, quant, report, integrity)
            else:
                self._download(repository, names, reference, report, integrity)
        return reference

    def _choose(self, repository: "HubRepository", name: RepoName) -> tuple[str, Reference]:
        if chosen := choose_gguf(name, repository.filenames):
            quant, files = chosen
            projector = projector_in_repository(files[0], repository.filenames)
        else:
            quant = (name.quant or IMPORT_QUANT).upper()
            files = [f"imported-{quant}.gguf"]
            projector = own_projector(Path(files[0])).name
        # A file with no quantisation is labelled by its name, which a model's name may not allow.
        model_id = RepoName.parse(str(replace(name, quant=quant))) or name
        return quant, Reference(str(model_id), repository.commit, files, projector, not chosen)

    def _record(self, names: list[RepoName], reference: Reference) -> None:
        for name in names:
            if not self._references.stored(name):
                self._references.write(name, reference)

    def _download(
        self,
        repository: "HubRepository",
        names: list[RepoName],
        reference: Reference,
        report: ProgressCallback,
        integrity: Integrity | None,
    ) -> None:
        reference.download_size = sum(map(repository.size, reference.filenames))
        self._record(names, reference)
        folder = self._commit_folder(reference)
        repository.download(reference.filenames, folder, report, integrity, self._verifier.trust)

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
            _check_source(reference, integrity)
        reference.download_size = sum(map(repository.size, _large_files(repository, estimate)))
        self._record(names, reference)
        if (target := self._references.paths(reference)[0]).exists():  # Under another revision.
            return
        disk.remove(target)  # What a killed import left takes space.
        needed = self._remaining_of_checkpoint(repository, reference, estimate) + estimate.size
        disk.require_space(target.parent, needed, reference.id)
        try:
            convert_repository(repository, target, quant, report)
        except (ModelLoadError, ModelNotFoundError):  # There is nothing to resume.
            self._references.remove(reference)
            raise

    def _remaining_of_checkpoint(
        self, repository: "HubRepository", reference: Reference, estimate: "ImportEstimate"
    ) -> int:
        large = _large_files(repository, estimate)
        return repository.remaining(large, self._references.checkpoint(reference))

    def _commit_folder(self, reference: Reference) -> Path:
        return self._references.folder / reference.commit


def _estimate(repository: "HubRepository", quant: str) -> "ImportEstimate":
    from stoker_engine.store.importer.convert import estimate_repository

    return estimate_repository(repository, quant)


def _large_files(repository: "HubRepository", estimate: "ImportEstimate") -> list[str]:
    return [*estimate.weights, *repository.among("tokenizer.json")]


def _check_source(reference: Reference, integrity: Integrity) -> None:
    """The weights are checked against this hash as they arrive, and go once they are imported."""
    if integrity.algorithm != "sha256":
        message = f"{reference.id} is a checkpoint on the hub, so its integrity must be a SHA-256"
        raise InvalidRequestError(message)
    if reference.source_sha256 is None:
        message = f"integrity cannot be checked: the hub has no SHA-256 for {reference.id}"
        raise InvalidRequestError(message)
    integrity.require(reference.source_sha256, f"The first safetensors file of {reference.id}")
