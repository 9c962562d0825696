"""The model store: what has been downloaded or imported, laid out as docs/store.md describes."""

import hashlib
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.store.filenames import DEFAULT_IMPORT_QUANT
from stoker_engine.store.files import AdapterFile, ModelFiles, open_gguf
from stoker_engine.store.integrity import HashCache, Integrity
from stoker_engine.store.local import LocalCheckpoint, LocalFile
from stoker_engine.store.preview import Preview
from stoker_engine.store.references import RepoFolder
from stoker_engine.store.remote import CONVERT_ADAPTER_ADVICE, RemoteModel
from stoker_engine.store.suggestions import unknown_name_error
from stoker_protocol.errors import DownloadError, ModelLoadError, ModelNotFoundError, StokerError
from stoker_protocol.model_names import RepoName, is_gguf
from stoker_protocol.options import LoraAdapter
from stoker_protocol.results import StoredModel


class Store:
    """Finds, downloads, imports, lists and deletes models by name.

    The hub's client and the importer are slow to import, so they are imported only when needed.
    """

    def __init__(self, home: Path, *, offline: bool) -> None:
        self.home, self.offline = home, offline
        self._root = home / "models"
        self._hash_cache = HashCache(self._root / "hashes")

    def fetch(
        self,
        name: str,
        report: ProgressCallback,
        integrity: str | None = None,
        adapters: Sequence[LoraAdapter] = (),
        draft_model: str | None = None,
    ) -> ModelFiles:
        """Return a model's files, after downloading or importing them if necessary."""
        expected = None if integrity is None else Integrity.parse(integrity)
        # The small files come first, so that a mistake in a name is found before a long download.
        fetched = [(each, self._fetch_adapter(each.name, report)) for each in adapters]
        draft = None
        if draft_model:
            with self._translate_part_errors("draft model", draft_model):
                draft = self.fetch(draft_model, report)
        with self._translate_errors(f"store {name}"):
            model = self._resolve(name)
            if not model.stored_files():
                self._obtain(name, report, integrity)
            files = model.fetch(report, expected)
            if isinstance(model, LocalFile) and (listed := self._stored_model_at(files.paths[0])):
                model, files = self._resolve(listed.id), replace(files, id=listed.id)
            files = replace(files, aliases=frozenset([*model.aliases(), *map(str, files.paths)]))
        for adapter, adapter_files in fetched:
            files = _with_adapter(files, adapter, adapter_files)
        return replace(files, draft=draft)

    def stored_adapters(self, adapters: Sequence[LoraAdapter]) -> tuple[AdapterFile, ...]:
        """Those of the adapters that need no download. Nothing is fetched or hashed."""
        found = []
        for each in adapters:
            with self._translate_part_errors("LoRA adapter", each.name):
                model = self._resolve_adapter(each.name)
                is_local = isinstance(model, LocalFile)
                path = (
                    model.describe(lambda *_: None).path
                    if is_local
                    else self.stored_path(each.name)
                )
                found += [AdapterFile(Path(path), each.scale)] if path else []
        return tuple(found)

    def stored_draft(self, name: str | None) -> ModelFiles | None:
        """A draft model's files, if it needs no download. Nothing is fetched or hashed."""
        if not name:
            return None
        with self._translate_part_errors("draft model", name):
            is_remote = isinstance(self._resolve(name), RemoteModel)
            path = self.stored_path(name) if is_remote else self.describe(name).path
            return open_gguf(Path(path)) if path else None

    def describe(self, name: str, report: ProgressCallback = lambda *_: None) -> StoredModel:
        """Describe a model without fetching weights. The hub is asked only if it is not stored."""
        with self._translate_errors(f"look up {name}"):
            model = self._resolve(name)
            described = model.describe(report)
            if isinstance(model, LocalFile):
                return self._stored_model_at(Path(described.id).resolve()) or described
            return described

    @contextmanager
    def preview(self, name: str, report: ProgressCallback) -> Iterator[Preview]:
        """Describe a model, with files that last for the block. No weights are fetched."""
        with self._translate_errors(f"look up {name}"):
            files = self._resolve(name).stored_files()
        if files:
            yield Preview(self.describe(name, report), *files)
            return
        with TemporaryDirectory(prefix="stoker-preview-", ignore_cleanup_errors=True) as folder:
            yield self._write_preview(name, Path(folder), report)

    def may_download(self, name: str) -> bool:
        return isinstance(self._resolve(name), RemoteModel) and not self.offline

    def stored_path(self, name: str) -> Path | None:
        """The first file of the model that `delete` would remove, if it is completely stored."""
        with suppress(StokerError, OSError):
            model = self._resolve(name)
            if not isinstance(model, LocalFile) and (files := model.stored_files()):
                return files[0].resolve()
        return None

    def delete(self, name: str, report: ProgressCallback) -> None:
        with self._translate_errors(f"delete {name}"):
            self._resolve(name).delete(report)

    def list_models(self) -> list[StoredModel]:
        with self._translate_errors("list the models"):
            models = list(LocalCheckpoint.list_models(self._root / "local", self._hash_cache))
            for folder in self._root.glob("hub/*/*/"):
                models += RepoFolder(folder).list_models()
        return sorted(models, key=lambda model: model.id.lower())

    def _obtain(self, name: str, report: ProgressCallback, integrity: str | None) -> None:
        """Lets a subclass download or import a model elsewhere, before `fetch` would do it here."""

    def _write_preview(self, name: str, folder: Path, report: ProgressCallback) -> Preview:
        with self._translate_errors(f"look up {name}"):
            model = self._resolve(name)
            assert not isinstance(model, LocalFile)
            return model.preview(folder, report)

    def _fetch_adapter(self, name: str, report: ProgressCallback) -> ModelFiles:
        with self._translate_part_errors("LoRA adapter", name):
            model = self._resolve_adapter(name)
            if isinstance(model, RemoteModel):
                files = model.fetch(report, None, may_import=False)
            else:
                files = model.fetch(report, None)
            if len(files.paths) > 1:
                raise ModelLoadError("An adapter must be a single file")
            # A projector that happens to lie beside the adapter is not part of it.
            sha256 = self._hash_cache.sha256(files.paths[0], report)
            return replace(files, projector=None, states=files.states[:1], digest=sha256)

    def _resolve_adapter(self, name: str) -> LocalFile | RemoteModel:
        if isinstance(model := self._resolve(name), LocalCheckpoint):
            raise ModelLoadError(f"It is a folder. {CONVERT_ADAPTER_ADVICE}")
        return model

    @contextmanager
    def _translate_part_errors(self, role: str, name: str) -> Iterator[None]:
        try:
            with self._translate_errors(f"store {name}"):
                yield
        except (DownloadError, ModelLoadError, ModelNotFoundError) as error:
            message = f"Cannot use the {role} {name}: {error.message}"
            raise type(error)(message, **error.details) from None

    def _stored_model_at(self, path: Path) -> StoredModel | None:
        """The stored model that has this file, for a caller who named it by its path."""
        if not path.is_relative_to(self._root.resolve()):
            return None
        listed = (each for each in self.list_models() if each.path)
        return next((each for each in listed if Path(each.path or "").resolve() == path), None)

    def _resolve(self, name: str) -> LocalFile | LocalCheckpoint | RemoteModel:
        """Decide whether a name is a checkpoint folder, a GGUF file or a repository."""
        if not name or "\0" in name:
            raise ModelNotFoundError("A model's name cannot be empty, or hold a NUL character")
        path = Path(os.path.expanduser(name)).absolute()
        folder, _, quant = str(path).rpartition(":")
        candidates = [(path, DEFAULT_IMPORT_QUANT)]
        if folder and not os.path.exists(path):
            candidates.append((Path(folder), quant.upper()))
        for source, quant in candidates:
            if os.path.isdir(source):
                return self._checkpoint(source, quant)
        repo = RepoName.parse(name)
        is_url = "://" in name or (repo and repo.file)
        if os.path.exists(path) or (is_gguf(name) and not is_url):
            return LocalFile(path, self._hash_cache)
        if repo:
            return RemoteModel(self._root / "hub", repo, self._hash_cache, offline=self.offline)
        for source, quant in candidates:
            if (removed := self._checkpoint(source, quant)).is_imported():
                return removed
        raise unknown_name_error(name, [each.id for each in self.list_models() if each.stored])

    def _checkpoint(self, source: Path, quant: str) -> LocalCheckpoint:
        return LocalCheckpoint(self._root / "local", source, quant, self._hash_cache)

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except StokerError:
            raise
        except OSError as cause:
            raise DownloadError(f"Cannot {action} in {self._root}: {cause}") from None


def _with_adapter(files: ModelFiles, adapter: LoraAdapter, adapter_files: ModelFiles) -> ModelFiles:
    """An adapter changes what a model computes, so its content and scale change the digest."""
    content = bytes.fromhex(files.digest + adapter_files.digest) + struct.pack("<f", adapter.scale)
    return replace(
        files,
        digest=hashlib.sha256(content).hexdigest(),
        states=files.states + adapter_files.states,
        adapters=(*files.adapters, AdapterFile(adapter_files.paths[0], adapter.scale)),
        requested_adapters=(*files.requested_adapters, adapter),
    )
