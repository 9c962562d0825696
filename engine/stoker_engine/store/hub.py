"""Lists and downloads a Hugging Face repository's files."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from stoker_engine.store.names import RepoName
from stoker_engine.store.report import Report
from stoker_protocol.errors import DownloadError, ModelNotFoundError, StokerError

_TIMEOUT = 60
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Remote:
    url: str
    size: int
    etag: str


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

    def download(self, filenames: list[str], folder: Path, report: Report) -> None:
        """Fetch the files that `folder` lacks. A file has its own name only once it is whole."""
        for name in filenames:
            if name.startswith("/") or ".." in PurePosixPath(name).parts or "\\" in name:
                raise DownloadError(f"{self._name.repo} has a file with the unsafe name {name!r}")
        with self._explained():
            missing = {name: self._find(name) for name in filenames if not (folder / name).exists()}
            total, done = sum(remote.size for remote in missing.values()), 0
            for name, remote in missing.items():
                _fetch(remote, folder / name, lambda n, d=done: report("download", d + n, total))  # type: ignore[misc]
                done += remote.size

    def _find(self, filename: str) -> _Remote:
        url = hub.hf_hub_url(self._name.repo, filename, revision=self.commit)
        found = hub.get_hf_file_metadata(url, timeout=_TIMEOUT)
        if found.size is None:
            raise DownloadError(f"The hub gave no size for {filename}")
        return _Remote(url, found.size, found.etag or "")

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


def _fetch(remote: _Remote, target: Path, report: Callable[[int], None]) -> None:
    partial = target.with_name(target.name + ".partial")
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
            raise DownloadError(f"The download of {target.name} stops at {had} bytes")
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
        intact = had == remote.size
        if re.fullmatch("[0-9a-f]{64}", remote.etag):  # A large file's etag is its SHA-256.
            intact = hashlib.file_digest(file, "sha256").hexdigest() == remote.etag
    if not intact:
        partial.unlink()
        raise DownloadError(f"{target.name} arrived damaged, and was discarded. Try again.")
    partial.replace(target)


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
