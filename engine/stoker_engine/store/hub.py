"""Lists and downloads a Hugging Face repository's files."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import anyio
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from stoker_engine.runtime.jobs import REPORT_INTERVAL, ProgressCallback
from stoker_engine.store.disk import partial_path, publish, require_space
from stoker_engine.store.integrity import Hasher, Hashes, Integrity, hash_file
from stoker_protocol.errors import DownloadError, ModelNotFoundError, StokerError
from stoker_protocol.model_names import RepoName

T = TypeVar("T")

_TIMEOUT = 60
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Remote:
    url: str
    size: int
    sha256: str | None


class HubRepository:
    """One commit of a repository."""

    def __init__(self, name: RepoName, report: ProgressCallback = lambda *_: None) -> None:
        """`report` is called while the hub is slow to answer, so that it can end the wait."""
        self._name, self._report = name, report
        ask = partial(hub.HfApi().model_info, name.repo, revision=name.revision, timeout=_TIMEOUT)
        info = self._ask(ask)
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
        self,
        filenames: list[str],
        folder: Path,
        report: ProgressCallback,
        integrity: Integrity | None = None,
        on_file: Callable[[Path, Hashes], object] = lambda *_: None,
    ) -> None:
        """Fetch the files that `folder` lacks, holding the first of `filenames` to `integrity`."""
        missing = {name: self._find(name) for name in filenames if not (folder / name).exists()}
        require_space(folder, self.remaining(filenames, folder), self._name.repo)
        total, done = sum(remote.size for remote in missing.values()), 0

        def advance(received: int) -> None:
            report("download", done + received, total)

        with self._explained():
            for name, remote in missing.items():
                held_to = integrity if name == filenames[0] else None
                on_file(folder / name, _Download(remote, folder / name, advance, held_to).run())
                done += remote.size

    def download_small(self, filenames: list[str], folder: Path) -> None:
        """For files that are no part of the progress shown. This can be cancelled all the same."""
        self.download(filenames, folder, lambda *_: self._report("download", 0, 0))

    def _find(self, filename: str) -> _Remote:
        if filename not in self._remotes:
            url = hub.hf_hub_url(self._name.repo, filename, revision=self.commit)
            found = self._ask(partial(hub.get_hf_file_metadata, url, timeout=_TIMEOUT))
            if found.size is None:
                raise DownloadError(f"The hub gave no size for {filename}")
            sha256 = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
            self._remotes[filename] = _Remote(url, found.size, sha256)
        return self._remotes[filename]

    def _ask(self, request: Callable[[], T]) -> T:
        """The hub's client blocks, so a request that is cancelled is left to end by itself."""
        with self._explained():
            on_thread = partial(anyio.to_thread.run_sync, request, abandon_on_cancel=True)
            return _interruptibly(on_thread, partial(self._report, "download", 0, 0))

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


class _Download:
    """One file's download. The file gets its own name only once it is whole and checked."""

    def __init__(
        self,
        remote: _Remote,
        target: Path,
        report: Callable[[int], None],
        integrity: Integrity | None,
    ) -> None:
        self._remote, self._target, self._integrity = remote, target, integrity
        self._partial = partial_path(target)
        self._hasher = Hasher(integrity)
        self._on_progress = report

    def run(self) -> Hashes:
        remote, integrity, name = self._remote, self._integrity, self._target.name
        if integrity and integrity.algorithm == "sha256" and remote.sha256:
            integrity.require(remote.sha256, name)  # No need to download it to find out.
        self._receive()
        hashes = self._hasher.hashes
        try:
            if _size(self._partial) != remote.size or remote.sha256 not in (None, hashes["sha256"]):
                raise DownloadError(f"{name} arrived damaged, and was discarded. Try again.")
            if integrity:
                integrity.require(hashes[integrity.algorithm], name)
        except DownloadError:
            self._partial.unlink()
            raise
        publish(self._partial, self._target)
        return hashes

    def _report(self) -> None:
        self._on_progress(self._hasher.size)

    def _receive(self) -> None:
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        hash_file(self._partial, self._hasher, self._report)  # What an earlier attempt left.
        failures = 0
        while (had := self._hasher.size) < self._remote.size:
            self._report()
            try:
                _interruptibly(self._append, self._report)
            except (StokerError, OSError):
                raise
            except Exception:  # A broken connection. What it delivered is kept.
                if failures >= _ATTEMPTS:
                    raise
            failures = 0 if self._hasher.size > had else failures + 1
            if failures > _ATTEMPTS:
                raise DownloadError(f"The download of {self._target.name} stops at {had} bytes")

    async def _append(self) -> None:
        start = self._hasher.size
        headers = build_hf_headers() | ({"Range": f"bytes={start}-"} if start else {})
        async with (
            hub.get_async_session() as session,
            session.stream(
                "GET", self._remote.url, headers=headers, follow_redirects=True, timeout=_TIMEOUT
            ) as response,
        ):
            hub.hf_raise_for_status(response)
            if not (resumes := response.status_code == 206):
                self._hasher = Hasher(self._integrity)
            with self._partial.open("ab" if resumes else "wb") as file:
                async for block in response.aiter_bytes():
                    file.write(block)
                    self._hasher.update(block)
                    self._report()


def _interruptibly(work: Callable[[], Awaitable[T]], tick: Callable[[], object]) -> T:
    """Run network I/O on this thread. If `tick` raises, it is cancelled, even when stalled."""

    async def watch() -> T:
        task = asyncio.ensure_future(work())
        while not (await asyncio.wait([task], timeout=REPORT_INTERVAL))[0]:
            tick()
        return task.result()

    return asyncio.run(watch())  # This cancels the task, if `watch` ends first.


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
