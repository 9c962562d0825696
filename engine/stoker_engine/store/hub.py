"""Lists and downloads a Hugging Face repository's files."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import anyio
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from stoker_engine.runtime.jobs import REPORT_INTERVAL, ProgressCallback
from stoker_engine.runtime.logs import log
from stoker_engine.store.disk import partial_path, require_space, sync_and_rename
from stoker_engine.store.hub_cache import CachedRepository
from stoker_engine.store.integrity import Hasher, Hashes, Integrity, hash_file
from stoker_protocol.errors import DownloadError, ModelNotFoundError, StokerError
from stoker_protocol.model_names import RepoName

T = TypeVar("T")

_TIMEOUT_SECONDS = 60
_BACKOFF_SECONDS = (1, 2, 4, 8, 16)
_MAX_WAIT_SECONDS = 600
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class _RemoteFile:
    """The hub's metadata for one file."""

    url: str
    size: int
    sha256: str | None


class HubRepository:
    """One commit of a Hugging Face repository."""

    def __init__(self, name: RepoName, report: ProgressCallback = lambda *_: None) -> None:
        """`report` is called while a request to the hub is pending, and can raise to cancel it."""
        self._name, self._report = name, report
        get_info = partial(
            hub.HfApi().model_info, name.repo, revision=name.revision, timeout=_TIMEOUT_SECONDS
        )
        info = self._call_hub(get_info)
        self.commit = info.sha or ""
        if not re.fullmatch(r"\w+", self.commit):
            raise DownloadError(f"The hub gave no commit for {name.repo}")
        self.filenames = [each.rfilename for each in info.siblings or []]
        for file in self.filenames:
            if file.startswith("/") or ".." in PurePosixPath(file).parts or "\\" in file:
                raise DownloadError(f"{name.repo} has a file with the unsafe name {file!r}")
        self._remote_files: dict[str, _RemoteFile] = {}

    def existing(self, *filenames: str) -> list[str]:
        """Return those of the file names that the repository has."""
        return [name for name in filenames if name in self.filenames]

    def size(self, filename: str) -> int:
        return self._file_metadata(filename).size

    def sha256(self, filename: str) -> str | None:
        """The hash that a download is checked against. The hub has one for large files only."""
        return self._file_metadata(filename).sha256

    def read(self, filename: str, start: int, count: int) -> bytes:
        """Fetch a part of a file, with a range request."""
        url, end = self._file_metadata(filename).url, start + count
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}

        def request() -> bytes:
            with hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                hub.hf_raise_for_status(response)
                # A server that ignores the range sends the whole file, of which the start is read.
                skipped, data = 0 if response.status_code == 206 else start, bytearray()
                for block in response.iter_bytes():
                    data += block
                    if len(data) >= skipped + count:
                        return bytes(data[skipped : skipped + count])
            raise DownloadError(f"The hub sent only a part of {filename}. Try again.")

        return self._call_hub(request)

    def remaining_bytes(self, filenames: list[str], folder: Path) -> int:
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
        """Fetch the files that `folder` lacks, and check the first name against `integrity`."""
        missing = {
            name: self._file_metadata(name) for name in filenames if not (folder / name).exists()
        }
        require_space(folder, self.remaining_bytes(filenames, folder), self._name.repo)
        total, done = sum(remote.size for remote in missing.values()), 0

        def on_progress(received: int) -> None:
            report("download", done + received, total)

        with self._translate_errors():
            for name, remote in missing.items():
                expected = integrity if name == filenames[0] else None
                backoff = _Backoff(self._name.repo, report)
                download = _Download(remote, folder / name, on_progress, expected, backoff)
                on_file(folder / name, download.run())
                done += remote.size

    def download_small(self, filenames: list[str], folder: Path) -> None:
        """Fetch files without counting them in the progress. This can still be cancelled."""
        self.download(filenames, folder, lambda stage, *_: self._report(stage, 0, 0))

    def _file_metadata(self, filename: str) -> _RemoteFile:
        if filename not in self._remote_files:
            url = hub.hf_hub_url(self._name.repo, filename, revision=self.commit)
            found = self._call_hub(partial(hub.get_hf_file_metadata, url, timeout=_TIMEOUT_SECONDS))
            if found.size is None:
                raise DownloadError(f"The hub gave no size for {filename}")
            sha256 = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
            self._remote_files[filename] = _RemoteFile(url, found.size, sha256)
        return self._remote_files[filename]

    def _call_hub(self, request: Callable[[], T]) -> T:
        """Run a blocking call of the hub's client. If cancelled, it finishes in the background."""
        on_thread = partial(anyio.to_thread.run_sync, request, abandon_on_cancel=True)
        backoff = _Backoff(self._name.repo, self._report)
        with self._translate_errors():
            while True:
                try:
                    return _run_interruptibly(on_thread, partial(self._report, "download", 0, 0))
                except errors.HfHubHTTPError as cause:
                    backoff.wait_or_raise(cause)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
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


Repository = HubRepository | CachedRepository


class _Backoff:
    """Waits between the attempts of one request.

    huggingface_hub's own `http_backoff` cannot be cancelled while it sleeps or reads.
    """

    def __init__(self, repo: str, report: ProgressCallback) -> None:
        self._repo, self._report = repo, report
        self._failures = 0

    def reset(self) -> None:
        self._failures = 0

    def wait_or_raise(self, cause: Exception) -> None:
        """Wait before the next attempt, or raise `cause` if there should be none."""
        response = cause.response if isinstance(cause, errors.HfHubHTTPError) else None
        is_final = response is not None and response.status_code not in _TRANSIENT_STATUSES
        if is_final or self._failures == len(_BACKOFF_SECONDS):
            raise cause
        requested = None if response is None else _requested_wait(response.headers)
        seconds = _BACKOFF_SECONDS[self._failures] if requested is None else requested
        reason = repr(cause) if response is None else f"HTTP {response.status_code}"
        if seconds > _MAX_WAIT_SECONDS:
            raise DownloadError(
                f"Cannot download {self._repo}: the hub answered with {reason}, and asks to try"
                f" again in {seconds:.0f} s",
                retry_after=seconds,
            )
        log.warning(
            "A request for %s failed with %s. Retrying in %.0f s", self._repo, reason, seconds
        )
        self._failures += 1
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            self._report("queue", 0, 1)  # Unlike a stalled download, this postpones a timeout.
            time.sleep(min(remaining, REPORT_INTERVAL))


def _requested_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks for, in `Retry-After` or in the hub's `RateLimit`."""
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        if (seconds := parsedate_to_datetime(retry_after).timestamp() - time.time()) > 0:
            return seconds
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return float(limit.reset_in_seconds + 1)  # The header's value is rounded down.
    return None


class _Download:
    """One file's resumable download, which is renamed into place once complete and verified."""

    def __init__(
        self,
        remote: _RemoteFile,
        target: Path,
        report: Callable[[int], None],
        integrity: Integrity | None,
        backoff: _Backoff,
    ) -> None:
        self._backoff = backoff
        self._remote, self._target, self._integrity = remote, target, integrity
        self._partial = partial_path(target)
        self._hasher = Hasher(integrity)
        self._on_progress = report

    def run(self) -> Hashes:
        remote, integrity, name = self._remote, self._integrity, self._target.name
        if integrity and integrity.algorithm == "sha256" and remote.sha256:
            integrity.require(remote.sha256, name)  # Fail before downloading anything.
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
        sync_and_rename(self._partial, self._target)
        return hashes

    def _report(self) -> None:
        self._on_progress(self._hasher.size)

    def _receive(self) -> None:
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        hash_file(self._partial, self._hasher, self._report)  # Resume an earlier attempt.
        furthest = self._hasher.size
        while self._hasher.size < self._remote.size:
            self._report()
            failure: Exception
            try:
                _run_interruptibly(self._receive_once, self._report)
                failure = DownloadError(
                    f"The download of {self._target.name} stops at {self._hasher.size} bytes"
                )
            except errors.HfHubHTTPError as cause:  # This is also an OSError.
                failure = cause
            except (StokerError, OSError):
                raise
            except Exception as cause:  # The connection broke. The bytes received so far are kept.
                failure = cause
            if self._hasher.size > furthest:
                furthest = self._hasher.size
                self._backoff.reset()
            else:
                self._backoff.wait_or_raise(failure)

    async def _receive_once(self) -> None:
        """Request the rest of the file. If the server ignores the range, start again."""
        start = self._hasher.size
        headers = build_hf_headers() | ({"Range": f"bytes={start}-"} if start else {})
        async with (
            hub.get_async_session() as session,
            session.stream(
                "GET",
                self._remote.url,
                headers=headers,
                follow_redirects=True,
                timeout=_TIMEOUT_SECONDS,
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


def _run_interruptibly(work: Callable[[], Awaitable[T]], on_interval: Callable[[], object]) -> T:
    """Run network I/O on this thread. If `on_interval` raises, even stalled I/O is cancelled."""

    async def run_and_report() -> T:
        task = asyncio.ensure_future(work())
        while not (await asyncio.wait([task], timeout=REPORT_INTERVAL))[0]:
            on_interval()
        return task.result()

    return asyncio.run(run_and_report())  # On an exception, this cancels the task.


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
