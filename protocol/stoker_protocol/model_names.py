"""Model names: `owner/repo[@REVISION][:QUANT]`, URLs, paths, and which mean the same model."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import parse_qs, quote, unquote

_REPO = re.compile(
    r"(?:https://)?(?:(?:hf|huggingface)\.co/)?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?(?::(?P<quant>\w[\w.-]*))?",
    re.ASCII,
)
_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>refs/pr/\d+|\w(?:[\w.-]|%2[Ff])*)(?:/(?P<file>[^?#]+))?)?"
    r"/?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII,
)
_CHECKPOINT_FILE = re.compile(r"config\.json|model[\w-]*\.safetensors(?:\.index\.json)?")
# Resolving a path costs a system call for each part, on the worker's event loop.
_MAX_PATH_PARTS = 32


@dataclass(frozen=True)
class RepoName:
    """A model on Hugging Face."""

    repo: str
    revision: str
    quant: str | None
    file: str | None = None
    """The path of a GGUF file in the repository, which a URL gives in place of `quant`."""

    @classmethod
    def parse(cls, name: str) -> "RepoName | None":
        if found := _URL.fullmatch(name):
            # The hub's file viewer puts the file's name in the query.
            viewed = parse_qs(found["query"] or "").get("show_file_info", [""])[0]
            file, revision = unquote(found["file"] or "") or viewed, found["revision"] or "main"
            if is_gguf(file):
                return cls(found["repo"], unquote(revision), None, file)
            if file and not _CHECKPOINT_FILE.fullmatch(file):
                return None
            name = f"{found['repo']}@{unquote(revision)}"
        found = _REPO.fullmatch(name)
        if found is None or is_gguf(found["repo"]):
            return None
        return cls(found["repo"], found["revision"] or "main", found["quant"])

    @property
    def canonical(self) -> str:
        quant = self.quant and self.quant.upper()
        return str(RepoName(self.repo.lower(), self.revision, quant, self.file))

    def __str__(self) -> str:
        if self.file:
            revision = quote(self.revision, safe="")
            return f"https://huggingface.co/{self.repo}/blob/{revision}/{quote(self.file)}"
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def is_gguf(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def canonical_name(name: str, *, follow_paths: bool = True) -> str:
    """Normalise a name's case, `hf.co/` prefix and `@main` suffix, or resolve it as a path.

    Only the store knows other equivalences, such as which quantisation a bare name means. It
    reports them as a model's aliases. A remote client's names are normalised without
    `follow_paths`, so that the client cannot learn which files the worker's machine has.
    """
    if repo := RepoName.parse(name):
        return repo.canonical
    is_path = os.path.isabs(name) or name.startswith((".", "~")) or is_gguf(name)
    if follow_paths and is_path and name.count("/") <= _MAX_PATH_PARTS:
        folder, _, quant = name.rpartition(":")
        for path, suffix in ((name, ""), (folder, f":{quant.upper()}")):
            with suppress(OSError, ValueError):
                if path:
                    return os.path.realpath(os.path.expanduser(path), strict=True) + suffix
    return name


class ModelAliases:
    """Maps any equivalent name of a reloaded model to the name that the client last used."""

    def __init__(self, *, follow_paths: bool = True) -> None:
        self._canonical = partial(canonical_name, follow_paths=follow_paths)
        self._aliases: dict[str, frozenset[str]] = {}

    def learn(self, name: str, aliases: Iterable[str]) -> None:
        self.forget(name)
        self._aliases[name] = frozenset(aliases)

    def forget(self, name: str) -> None:
        self._aliases.pop(name, None)

    def resolve(self, name: str) -> str:
        """Return the name last used for this model, or `name` if there is none. Thread-safe."""
        known = self._aliases.copy()
        if (aliases := known.get(name)) is None:
            aliases = frozenset([self._canonical(name)] if any(known.values()) else [])
        matches = (each for each in reversed(known) if each == name or aliases & known[each])
        return next(matches, name)

    def identify(self, name: str) -> str:
        """Return a key that all names of one model share. It is valid until the next `learn`."""
        resolved = self.resolve(name)
        return resolved if resolved in self._aliases else self._canonical(name)
