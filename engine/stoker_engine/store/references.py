"""A repository's folder in the store, with the references that map names to its files."""

import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from stoker_engine.store import disk
from stoker_engine.store.filenames import IMPORT_QUANTS
from stoker_engine.store.files import describe_files
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.model_names import RepoName
from stoker_protocol.results import StoredModel

_BY_FILE = "file="
"""Marks the reference of a file that no `:QUANT` selects."""


class Reference(disk.Record):
    """The record that maps a model's name to a commit and its files.

    It is written before the files are fetched, so that an unfinished download can be deleted.
    """

    id: str
    commit: str
    files: list[str]
    projector: str | None = None
    """For an import, this is the projector's expected name. A text-only model has no such file."""
    imported: bool = False
    source_sha256: str | None = None
    """The hash of an import's first safetensors file, which is deleted after the import."""
    download_size: int = 0
    """The total size of the files to fetch. Version 0.1.0 did not record it."""
    cached_model: str | None = None
    """The snapshot folder in the Hugging Face cache that holds `files`, if they are used there."""
    cached_projector: str | None = None
    """The snapshot folder that holds `projector`, if it is used there."""
    quantizations: list[str] = []
    """The repository's GGUF models when this one was fetched. Version 0.1.0 did not record them."""

    @property
    def offered_quants(self) -> list[str]:
        return [*IMPORT_QUANTS] if self.imported else self.quantizations

    @property
    def filenames(self) -> list[str]:
        return [*self.files, self.projector] if self.projector else self.files

    def is_same_model(self, other: "Reference") -> bool:
        return (self.commit, self.files) == (other.commit, other.files)


class RepoFolder:
    """One repository's references and files. Callers must hold its lock to change them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: RepoName) -> Reference | None:
        if name.file is None:
            return disk.read_record(self._reference_path(name), Reference)
        # A URL names a file, under whichever name that file was fetched.
        matches = [
            each
            for path, each in self._readable_references().items()
            if name.file in each.files and name.revision in (_parse_stem(path)[0], each.commit)
        ]
        return max(matches, key=self._is_complete, default=None)

    def read_if_complete(self, name: RepoName) -> Reference | None:
        reference = self.read(name)
        return reference if reference and self._is_complete(reference) else None

    def paths(self, reference: Reference) -> list[Path]:
        return self._locate(reference, reference.files, reference.cached_model)

    def projector(self, reference: Reference) -> Path | None:
        if reference.projector is None:
            return None
        [path] = self._locate(reference, [reference.projector], reference.cached_projector)
        return None if reference.imported and not path.exists() else path

    def missing_from_cache(self, name: RepoName) -> Path | None:
        """A file of this model that was used in the Hugging Face cache, and has been removed."""
        if (reference := self.read(name)) is None:
            return None
        paths = filter(None, [*self.paths(reference), self.projector(reference)])
        missing = (each for each in paths if not each.exists())
        return next((each for each in missing if not each.is_relative_to(self.folder)), None)

    def checkpoint_folder(self, reference: Reference) -> Path:
        """Where the importer keeps a checkpoint until it is converted."""
        return self.folder / reference.commit / "checkpoint"

    def describe(self, reference: Reference) -> StoredModel:
        name = self.listed_id(reference)
        model = describe_files(name, self.paths(reference), self.projector(reference))
        model.quantizations = reference.offered_quants
        return model

    def listed_id(self, reference: Reference) -> str:
        """A model that was fetched under several revisions is listed under one of them."""
        same = (
            each for each in self._readable_references().values() if each.is_same_model(reference)
        )
        return next(same, reference).id

    def aliases(self, reference: Reference) -> set[str]:
        """The canonical names that resolve to this model."""
        repo, names = "/".join(self.folder.parts[-2:]), set()
        for path, each in self._readable_references().items():
            if each.is_same_model(reference):
                named_revision, quant = _parse_stem(path)
                for revision in (named_revision, each.commit):
                    if not quant.startswith(_BY_FILE):
                        names.add(RepoName(repo, revision, quant).canonical)
                    if not each.imported:
                        names.add(RepoName(repo, revision, None, each.files[0]).canonical)
        return names

    def list_models(self) -> list[StoredModel]:
        """List the complete models and the unfinished downloads."""
        models: dict[tuple[str, ...], StoredModel] = {}
        for reference in self._readable_references().values():
            key = (reference.commit, *reference.files)
            with suppress(FileNotFoundError):  # Another process has just deleted the model.
                if key in models:
                    continue
                if self._is_complete(reference):
                    models[key] = self.describe(reference)
                elif unfinished := self._describe_unfinished(reference):
                    models[key] = unfinished
        return list(models.values())

    def write(self, name: RepoName, reference: Reference) -> None:
        replaced = disk.read_record(self._reference_path(name), Reference)
        disk.write_record(self._reference_path(name), reference)
        if replaced and replaced != reference:  # A newer commit replaces an unfinished download.
            self._remove_files(replaced, list(self._all_references().values()))

    def remove(self, reference: Reference) -> None:
        """Remove a model's files and then its references, so that a failure can be retried."""
        known = self._all_references()
        aliases = [path for path, each in known.items() if each.is_same_model(reference)]
        self._remove_files(reference, [known[path] for path in known if path not in aliases])
        for path in aliases:
            path.unlink()

    def _locate(self, reference: Reference, files: list[str], snapshot: str | None) -> list[Path]:
        """The store's own copies take precedence, since they replace files that left the cache."""
        own = [self.folder / reference.commit / file for file in files]
        if snapshot is None or all(map(Path.exists, own)):
            return own
        return [Path(snapshot, file) for file in files]

    def _remove_files(self, reference: Reference, kept: list[Reference]) -> None:
        """Remove a reference's files, except those that the `kept` references need."""
        same_commit = [each for each in kept if each.commit == reference.commit]
        shared = {file for each in same_commit for file in each.filenames}
        for file in reference.filenames:
            if file not in shared:
                disk.remove(self.folder / reference.commit / file)
        if reference.imported and all(map(self._is_complete, same_commit)):
            shutil.rmtree(self.checkpoint_folder(reference), ignore_errors=True)
        disk.remove_empty_folders(self.folder)

    def _describe_unfinished(self, reference: Reference) -> StoredModel | None:
        files = [self.folder / reference.commit / file for file in reference.filenames]
        files = [each for file in files for each in disk.with_partials(file)]
        files += self.checkpoint_folder(reference).rglob("*") if reference.imported else []
        if not (stats := [each.stat() for each in files if each.is_file()]):
            return None
        size, modified = sum(s.st_size for s in stats), int(max(s.st_mtime for s in stats))
        remaining = max(reference.download_size - size, 0)
        vision = not reference.imported and reference.projector is not None
        return StoredModel(reference.id, size, False, remaining, None, modified, vision)

    def _readable_references(self) -> dict[Path, Reference]:
        """The references, with those of `main` first, and without any from a newer Stoker."""
        found = {}
        for path in sorted(self.folder.glob("*.json"), key=lambda p: (not p.match("main@*"), p)):
            with suppress(ModelLoadError):
                if reference := disk.read_record(path, Reference):
                    found[path] = reference
        return found

    def _all_references(self) -> dict[Path, Reference]:
        """All references. Raises if a newer Stoker wrote one, since its files are unknown."""
        found = {path: disk.read_record(path, Reference) for path in self.folder.glob("*.json")}
        return {path: reference for path, reference in found.items() if reference}

    def _is_complete(self, reference: Reference) -> bool:
        paths = [*self.paths(reference), self.projector(reference)]
        return bool(reference.files) and all(path.exists() for path in paths if path)

    def _reference_path(self, name: RepoName) -> Path:
        key = (
            _BY_FILE + disk.short_hash(name.file) if name.file else quote(name.quant or "").upper()
        )
        return self.folder / f"{quote(name.revision, safe='')}@{key}.json"


def _parse_stem(reference_path: Path) -> tuple[str, str]:
    """The revision and the quantisation in a reference's file name."""
    revision, _, quant = reference_path.stem.partition("@")
    return unquote(revision), unquote(quant)
