"""Lists and downloads a Hugging Face repository's files."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from stoker_engine.store.disk import partial_path, publish, require_space
from stoker_engine.store.integrity import Integrity, hash_file
from stoker_engine.store.names import RepoName
from stoker_engine.store.report import Report
from stoker_protocol.errors import DownloadError, ModelNotFoundError, StokerError

_TIMEOUT = 60
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Remote:
    url: str
    size: int
    sha256: str | None


class Repository:
    """One commit of a repository."""

    def __init__(self, name: RepoName) -> None:
        self._name = name
        with self._explained():
            info = hub.HfApi().model_info(name.repo, revision=name.revision, timeout=_TIMEOUT)
        self.commit = info.sha or ""
        if not re.fullmatch(r"\w+", self.commit):
            raise DownloadError(f"The hub gave no commit for {name.repo}")
        self.filenames = [each.rfilename for each in info.siblings or []]
        for file in self.filenames:
            if file.startswith("/") or ".." in PurePosixPath(file).parts or "\\" in file:
                raise DownloadError(f"{name.repo} has a file with the unsafe name {file!r}")
        self._remotes: dict[str, _Remote] = {}

    def among(self, *filenames: str) -> list[str]:
        """Those that the repository has."""
        return [name for name in filenames if name in self.filenames]

    def size(self, filename: str) -> int:
        return self._find(filename).size

    def sha256(self, filename: str) -> str | None:
        """What a download of the file is checked against. The hub has it for large files."""
        return self._find(filename).sha256

    def remaining(self, filenames: list[str], folder: Path) -> int:
        """The bytes that `download` would fetch."""
        return sum(
            max(0, self.size(name) - _size(partial_path(folder / name)))
            for name in filenames
            if not (folder / name).exists()
        )

    def download(
        self, filenames: list[str], folder: Path, report: Report, integrity: Integrity | None = None
    ) -> None:
        """Fetch the files that `folder` lacks, holding the first of `filenames` to `integrity`."""
        missing = {name: self._find(name) for name in filenames if not (folder / name).exists()}
        require_space(folder, self.remaining(filenames, folder), self._name.repo)
        total, done = sum(remote.size for remote in missing.values()), 0

        def advance(received: int) -> None:
            report("download", done + received, total)

        with self._explained():
            for name, remote in missing.items():
                _fetch(remote, folder / name, advance, integrity if name == filenames[0] else None)
                done += remote.size

    def _find(self, filename: str) -> _Remote:
        if filename not in self._remotes:
            with self._explained():
                url = hub.hf_hub_url(self._name.repo, filename, revision=self.commit)
                found = hub.get_hf_file_metadata(url, timeout=_TIMEOUT)
            if found.size is None:
                raise DownloadError(f"The hub gave no size for {filename}")
            sha256 = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
            self._remotes[filename] = _Remote(url, found.size, sha256)
        return self._remotes[filename]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        repo = self._name.repo
        try:
            yield
        except StokerError:
            raise
        except errors.GatedRepoError:
            message = f"{repo} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
            raise DownloadError(message) from None
        except errors.RevisionNotFoundError:
            raise ModelNotFoundError(f"{repo} has no revision {self._name.revision}") from None
        except Exception as cause:  # The hub's client lets its HTTP library's errors through.
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status in (401, 404) or isinstance(cause, errors.HFValidationError):
                message = f"Hugging Face has no {repo}, or it is private and needs HF_TOKEN"
                raise ModelNotFoundError(message) from None
            reason = f"the hub answered with HTTP {status}" if status else str(cause) or repr(cause)
            raise DownloadError(f"Cannot download {repo}: {reason}") from None


def _fetch(
    remote: _Remote, target: Path, report: Callable[[int], None], integrity: Integrity | None
) -> None:
    """The file gets its own name only once it is whole and checked."""
    if integrity and integrity.algorithm == "sha256" and remote.sha256:
        integrity.require(remote.sha256, target.name)  # No need to download it to find out.
    partial = partial_path(target)
    _receive(remote, partial, report)

    @cache
    def hashed(algorithm: str) -> str:
        return hash_file(partial, algorithm, lambda: report(remote.size))

    try:
        if _size(partial) != remote.size or (remote.sha256 and hashed("sha256") != remote.sha256):
            raise DownloadError(f"{target.name} arrived damaged, and was discarded. Try again.")
        if integrity:
            integrity.require(hashed(integrity.algorithm), target.name)
    except DownloadError:
        partial.unlink()
        raise
    publish(partial, target)


def _receive(remote: _Remote, partial: Path, report: Callable[[int], None]) -> None:
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failures = 0
    while (had := partial.stat().st_size) < remote.size:
        try:
            _append(remote, partial, had, report)
        except (StokerError, OSError):
            raise
        except Exception:  # A broken connection. What it delivered is kept.
            if failures >= _ATTEMPTS:
                raise
        failures = 0 if partial.stat().st_size > had else failures + 1
        if failures > _ATTEMPTS:
            raise DownloadError(f"The download of {partial.stem} stops at {had} bytes")


def _append(remote: _Remote, partial: Path, start: int, report: Callable[[int], None]) -> None:
    report(start)
    headers = build_hf_headers() | ({"Range": f"bytes={start}-"} if start else {})
    request = hub.get_session().stream(
        "GET", remote.url, headers=headers, follow_redirects=True, timeout=_TIMEOUT
    )
    with request as response:
        hub.hf_raise_for_status(response)
        with partial.open("ab" if response.status_code == 206 else "wb") as file:
            for block in response.iter_bytes():
                file.write(block)
                report(file.tell())


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
