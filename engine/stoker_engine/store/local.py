"""Models in the user's own folders: GGUF files, and checkpoints that the store imports."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store import disk
from stoker_engine.store.filenames import (
    DEFAULT_IMPORT_QUANT,
    IMPORT_QUANTS,
    find_local_projector,
    imported_projector_path,
    is_projector,
)
from stoker_engine.store.files import (
    SPLIT_SUFFIX,
    ModelFiles,
    describe_files,
    open_gguf,
    split_names,
)
from stoker_engine.store.integrity import HashCache, Integrity
from stoker_engine.store.preview import Preview
from stoker_protocol.errors import InvalidRequestError, ModelLoadError, ModelNotFoundError
from stoker_protocol.model_names import is_gguf
from stoker_protocol.results import StoredModel


class LocalFile:
    """A GGUF model that is named by its path."""

    def __init__(self, path: Path, hash_cache: HashCache) -> None:
        self._path = path
        self._hash_cache = hash_cache

    def fetch(self, report: ProgressCallback, integrity: Integrity | None) -> ModelFiles:
        files = self._open()
        return replace(files, digest=self._hash_cache.digest(files.all_paths, integrity, report))

    def stored_files(self) -> tuple[Path, Path | None]:
        """The first file and the projector. They are not opened, and may not exist."""
        if is_projector(self._path.name):
            raise ModelLoadError(
                f"{self._path} is a vision projector, not a model. Name the model's file, and the"
                " projector is found beside it."
            )
        first = _first_part(self._path)
        projector, real = find_local_projector(first), Path(os.path.realpath(first))
        # A symbolic link is normally followed. In Hugging Face's cache it is not, because only the
        # links there have the file names that identify a model's parts and its projector.
        if real != first and is_gguf(real.name) and not SPLIT_SUFFIX.search(first.name):
            real = _first_part(real)
            real_projector = find_local_projector(real)
            if projector is None or (
                real_projector and real_projector.resolve() == projector.resolve()
            ):
                first, projector = real, real_projector
        elif real.name == first.name and not first.is_symlink():
            first = real
        return first, projector

    def aliases(self) -> set[str]:
        return set()

    def describe(self, report: ProgressCallback) -> StoredModel:
        files = self._open()
        model = describe_files(files.id, files.paths, files.projector)
        model.path = files.id
        return model

    def delete(self, report: ProgressCallback) -> None:
        if not os.path.exists(self._path):
            raise ModelNotFoundError(f"The model file does not exist: {self._path}")
        raise InvalidRequestError(
            f"{self._path} is a file. Stoker deletes only what it downloaded or imported, by id."
        )

    def _open(self) -> ModelFiles:
        first, projector = self.stored_files()
        return replace(open_gguf(first, projector), id=str(first))


def _first_part(path: Path) -> Path:
    return path.with_name(split_names(path.name)[0])


class _SourceRecord(disk.Record):
    """Records which checkpoint folder a set of imports came from."""

    path: str


class LocalCheckpoint:
    """One quantisation of a checkpoint folder. Its import still works if the folder is removed."""

    def __init__(self, root: Path, source: Path, quant: str, hash_cache: HashCache) -> None:
        self._source = Path(os.path.realpath(source))
        self._quant = quant
        self._hash_cache = hash_cache
        self._folder = root / disk.short_hash(str(self._source))
        self._filename = f"imported-{quote(quant, safe='')}.gguf"
        self._id = str(self._source) + ("" if quant == DEFAULT_IMPORT_QUANT else f":{quant}")

    @classmethod
    def list_models(cls, root: Path, hash_cache: HashCache) -> Iterator[StoredModel]:
        for folder in root.glob("*/"):
            try:
                source = disk.read_record(folder / "source.json", _SourceRecord)
            except ModelLoadError:  # A newer Stoker wrote this record.
                continue
            if source is None:
                continue
            for target in folder.glob("*/imported-*.gguf"):
                quant = unquote(target.stem.removeprefix("imported-"))
                checkpoint = cls(root, Path(source.path), quant, hash_cache)
                if target == checkpoint._import_path():
                    yield checkpoint._describe(target)

    def is_imported(self) -> bool:
        return any(self._folder.glob(f"*/{self._filename}"))

    def fetch(self, report: ProgressCallback, integrity: Integrity | None) -> ModelFiles:
        self._refuse_newer_format()
        if integrity:
            self._hash_cache.digest([self._first_weights()], integrity, report)
        if not (target := self._import_path()).exists():
            with disk.locked(self._folder, report):
                if not target.exists():
                    self._import(target, report)
        files = open_gguf(target, _existing_projector(target))
        return replace(
            files, digest=self._hash_cache.digest(files.all_paths, None, report), id=self._id
        )

    def stored_files(self) -> tuple[Path, Path | None] | None:
        target = self._import_path()
        return (target, _existing_projector(target)) if target.exists() else None

    def aliases(self) -> set[str]:
        return {self._id, f"{self._source}:{self._quant}"}

    def describe(self, report: ProgressCallback) -> StoredModel:
        if (target := self._import_path()).exists():
            return self._describe(target)
        from stoker_engine.store.importer.convert import estimate_folder

        estimate = estimate_folder(self._source, self._quant)
        estimate.require_importable(self._id)
        model = StoredModel(self._id, estimate.size, False, 0, vision=estimate.vision)
        model.quantizations = [*IMPORT_QUANTS]
        return model

    def preview(self, folder: Path, report: ProgressCallback) -> Preview:
        from stoker_engine.store.importer.convert import estimate_folder, preview_folder

        model = self.describe(report)
        needed = estimate_folder(self._source, self._quant).disk_space
        model.load_error = disk.lack_of_space(self._folder, needed, self._id)
        return preview_folder(model, self._source, self._quant, folder)

    def delete(self, report: ProgressCallback) -> None:
        pattern = f"*/*{Path(self._filename).stem}.*"
        if not any(self._folder.glob(pattern)):
            raise ModelNotFoundError(
                f"The store has no {self._quant} import of {self._source}, and Stoker never"
                " deletes the folder itself"
            )
        with disk.locked(self._folder, report):
            self._refuse_newer_format()
            for folder in self._folder.glob("*/"):
                files = [folder / self._filename, imported_projector_path(folder / self._filename)]
                for path in files:
                    disk.remove(path)
                self._hash_cache.forget(files)
            disk.remove_empty_folders(self._folder)
            if not any(self._folder.glob("*/")):
                (self._folder / "source.json").unlink(missing_ok=True)

    def _refuse_newer_format(self) -> None:
        disk.read_record(self._folder / "source.json", _SourceRecord)

    def _import_path(self) -> Path:
        """The path for the import of the folder's current files. It changes when they change."""
        if not self._source.is_dir():
            return next(self._folder.glob(f"*/{self._filename}"), self._folder / self._filename)
        files = sorted([*self._source.iterdir(), *self._source.glob("*_Pooling/*")])
        stats = {str(f.relative_to(self._source)): f.stat() for f in files if f.is_file()}
        state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        return self._folder / disk.short_hash(state) / self._filename

    def _describe(self, target: Path) -> StoredModel:
        model = describe_files(self._id, [target], _existing_projector(target))
        model.quantizations = [*IMPORT_QUANTS]
        return model

    def _first_weights(self) -> Path:
        from stoker_engine.store.importer.convert import estimate_folder

        if not (weights := estimate_folder(self._source, self._quant).weights):
            raise InvalidRequestError(f"{self._source} has no weights to check against integrity")
        return self._source / weights[0]

    def _import(self, target: Path, report: ProgressCallback) -> None:
        from stoker_engine.store.importer.convert import convert, estimate_folder

        for outdated in set(self._folder.glob("*/")) - {target.parent}:
            imports = list(outdated.glob("*.gguf"))
            shutil.rmtree(outdated, ignore_errors=True)
            self._hash_cache.forget(imports)
        disk.remove(target)  # Free the space that an interrupted import has taken.
        needed = estimate_folder(self._source, self._quant).disk_space
        disk.require_space(self._folder, needed, self._id)
        disk.write_record(self._folder / "source.json", _SourceRecord(str(self._source)))
        convert(self._source, target, self._quant, report)


def _existing_projector(target: Path) -> Path | None:
    return path if (path := imported_projector_path(target)).exists() else None
