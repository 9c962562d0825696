"""Hashes model files, to compute a model's digest and to check an `integrity` value."""

import base64
import hashlib
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker_engine.runtime.jobs import REPORT_INTERVAL, ProgressCallback
from stoker_engine.store.disk import Record, read_record, short_hash, write_record
from stoker_engine.store.files import FileState, file_state
from stoker_protocol.errors import AbortedError, DownloadError, InvalidRequestError, ModelLoadError

_ALGORITHMS = {32: "sha256", 48: "sha384", 64: "sha512"}
_HEX = re.compile(r"(?:(sha\d+):)?([0-9a-f]+)", re.IGNORECASE)
_SRI = re.compile(r"(sha\d+)-([\w+/-]+)=*", re.IGNORECASE)
_BLOCK_BYTES = 2**22
_HASH_THREADS = 4
# The resolution of file timestamps, in seconds. FAT and HFS+ store only whole seconds.
_CLOCK_TICK, _COARSE_CLOCK_TICK = 0.02, 2.0

Hashes = dict[str, str]
"""Hex digests, by algorithm."""


@dataclass(frozen=True)
class Integrity:
    """An expected hash, given in hex or in Subresource Integrity (SRI) form."""

    algorithm: str
    hex: str
    is_sri: bool

    @classmethod
    def parse(cls, text: str) -> "Integrity":
        with suppress(ValueError):
            if found := _HEX.fullmatch(text.strip()) or _SRI.fullmatch(text.strip()):
                is_sri = found.re is _SRI
                raw = (
                    base64.urlsafe_b64decode(found[2] + "==") if is_sri else bytes.fromhex(found[2])
                )
                algorithm = _ALGORITHMS.get(len(raw))
                if algorithm and (found[1] or algorithm).lower() == algorithm:
                    return cls(algorithm, raw.hex(), is_sri)
        raise InvalidRequestError(
            f"integrity must be sha256:HEX, HEX or sha256-BASE64 (or sha384, sha512), not {text!r}"
        )

    def require(self, actual_hex: str, filename: str) -> None:
        """Raise `DownloadError` unless the file's hash is the expected one."""
        if actual_hex != self.hex:
            expected, actual = self._format(self.hex), self._format(actual_hex)
            raise DownloadError(
                f"{filename} fails its integrity check: expected {expected}, found {actual}",
                expected=expected,
                actual=actual,
            )

    def _format(self, digits: str) -> str:
        if self.is_sri:
            return f"{self.algorithm}-{base64.b64encode(bytes.fromhex(digits)).decode()}"
        return f"{self.algorithm}:{digits}"


class Hasher:
    """Computes SHA-256, and the hash that an `integrity` needs, in one pass."""

    def __init__(self, integrity: Integrity | None) -> None:
        self._states = {name: hashlib.new(name) for name in _algorithms(integrity)}
        self.size = 0

    def update(self, block: bytes) -> None:
        for state in self._states.values():
            state.update(block)
        self.size += len(block)

    @property
    def hashes(self) -> Hashes:
        return {name: state.hexdigest() for name, state in self._states.items()}


def hash_file(path: Path, hasher: Hasher, on_block: Callable[[], object]) -> Hashes:
    """Hash a file. `on_block` runs after each block, and can raise to cancel a long read."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
            on_block()
    return hasher.hashes


class _HashRecord(Record):
    """A file's cached hashes, which are valid while the file has the recorded state."""

    state: FileState
    hashes: Hashes


class HashCache:
    """Caches file hashes on disk, so that a file is read again only when it has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def digest(
        self, paths: Sequence[Path], integrity: Integrity | None, report: ProgressCallback
    ) -> str:
        """Return the SHA-256 of the files' SHA-256s, and check the first against `integrity`."""
        hashes = {path: self._cached_hashes(path) for path in paths}
        integrities = dict.fromkeys(paths[1:], None) | {paths[0]: integrity}
        hashers = {
            path: Hasher(each)
            for path, each in integrities.items()
            if not _algorithms(each) <= hashes[path].keys()
        }
        for path, found in self._hash_files(hashers, report).items():
            hashes[path] |= found
        if integrity:
            integrity.require(hashes[paths[0]][integrity.algorithm], str(paths[0]))
        joined = b"".join(bytes.fromhex(hashes[path]["sha256"]) for path in paths)
        return hashlib.sha256(joined).hexdigest()

    def sha256(self, path: Path, report: ProgressCallback) -> str:
        known = self._cached_hashes(path) or self._hash_files({path: Hasher(None)}, report)[path]
        return known["sha256"]

    def record_download(self, path: Path, hashes: Hashes) -> None:
        """Cache the hashes that were computed while a file was downloaded."""
        self._save(path, _stable_state(path), hashes)

    def forget(self, paths: Iterable[Path]) -> None:
        """Remove the records of those paths that no longer exist."""
        for path in paths:
            if not path.exists():
                self._record_path(path).unlink(missing_ok=True)

    def _hash_files(
        self, hashers: dict[Path, Hasher], report: ProgressCallback
    ) -> dict[Path, Hashes]:
        """Hash files in parallel. Each is cached as it finishes, so a cancel keeps that work."""
        total, stopped = sum(path.stat().st_size for path in hashers), threading.Event()

        def check_stopped() -> None:
            if stopped.is_set():
                raise AbortedError("The hash is no longer wanted")

        def read(path: Path) -> Hashes:
            state = _stable_state(path)
            hashes = hash_file(path, hashers[path], check_stopped)
            if file_state(path) != state:
                raise ModelLoadError(f"{path} changed while it was being read. Try again.")
            self._save(path, state, self._cached_hashes(path) | hashes)
            return hashes

        with ThreadPoolExecutor(_HASH_THREADS, "hash") as readers:
            try:
                reads = {path: readers.submit(read, path) for path in hashers}
                while (tasks := wait(reads.values(), REPORT_INTERVAL, FIRST_EXCEPTION)).not_done:
                    for each in tasks.done:
                        each.result()
                    # The total is one too high, so that the `load` stage never looks complete.
                    report("load", sum(each.size for each in hashers.values()), total + 1)
            except BaseException:
                stopped.set()
                raise
        return {path: each.result() for path, each in reads.items()}

    def _cached_hashes(self, path: Path) -> Hashes:
        known = read_record(self._record_path(path), _HashRecord)
        # Version 0.1.0 recorded no inode.
        is_current = known and known.state in (state := file_state(path), state[:3])
        return known.hashes if known and is_current else {}

    def _save(self, path: Path, state: FileState, hashes: Hashes) -> None:
        with suppress(OSError):  # A full or read-only store only makes the next load slower.
            write_record(self._record_path(path), _HashRecord(state, hashes))

    def _record_path(self, path: Path) -> Path:
        return self._folder / f"{short_hash(str(path.resolve()))}.json"


def _algorithms(integrity: Integrity | None) -> set[str]:
    return {"sha256", integrity.algorithm} if integrity else {"sha256"}


def _stable_state(path: Path) -> FileState:
    """Return a file's state, once any further write is certain to change it.

    A write within the same timestamp tick as the previous one may leave the state unchanged, so
    this waits for that tick to end.
    """
    state, changed = file_state(path), path.stat().st_ctime
    tick = _COARSE_CLOCK_TICK if changed.is_integer() else _CLOCK_TICK
    time.sleep(min(max(changed + tick - time.time(), 0), tick))
    return state
