"""Crash-safe writes and locking for the store, which several processes may share."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import msgspec

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_protocol.errors import DownloadError, ModelLoadError

FORMAT_VERSION = 1


class Record(msgspec.Struct, kw_only=True):
    """The base class of the store's JSON files."""

    version: int = FORMAT_VERSION


R = TypeVar("R", bound=Record)


def read_record(path: Path, kind: type[R]) -> R | None:
    """Read a record. A missing or damaged one is None, since the next fetch writes it again."""
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=Record).version > FORMAT_VERSION:
            raise ModelLoadError(f"{path} was written by a newer Stoker. Upgrade to use it.")
        return msgspec.json.decode(data, type=kind)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None


def write_record(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid4().hex}.partial")  # Writers may run concurrently.
    try:
        partial.write_bytes(msgspec.json.encode(record))
        sync_and_rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def partial_path(target: Path) -> Path:
    return target.with_name(target.name + ".partial")


def unquantised_path(target: Path) -> Path:
    """Where an import writes the input of llama.cpp's quantiser."""
    return target.with_suffix(".unquantised.partial")


def sync_and_rename(partial: Path, target: Path) -> None:
    """Rename a complete file, after a sync so that a power cut cannot leave it incomplete."""
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(target)


def with_partials(target: Path) -> tuple[Path, ...]:
    """A file's path, and the paths that an unfinished download or import of it can leave."""
    return target, partial_path(target), target.with_suffix(".partial"), unquantised_path(target)


def remove(target: Path) -> None:
    for path in with_partials(target):
        path.unlink(missing_ok=True)


def remove_empty_folders(root: Path) -> None:
    for folder in sorted(root.glob("*/**/"), reverse=True):
        with suppress(OSError):
            folder.rmdir()


def require_space(folder: Path, needed: int, what: str) -> None:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise DownloadError(
            f"{what} needs {needed / 1e6:,.1f} MB of disk space, and {existing} has"
            f" {free / 1e6:,.1f} MB free. Delete a model, or move STOKER_HOME.",
            needed=needed,
            free=free,
        )


def lack_of_space(folder: Path, needed: int, what: str) -> str | None:
    """The message with which `require_space` would refuse, if it would."""
    try:
        require_space(folder, needed, what)
    except DownloadError as error:
        return error.message
    return None


@contextmanager
def locked(folder: Path, report: ProgressCallback) -> Iterator[None]:
    """Hold a folder's inter-process lock. `report` is called during the wait, and can cancel it.

    The lock file is never removed, because a waiting process may have it open.
    """
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            report("queue", 0, 1)
    try:
        yield
    finally:
        lock.release()


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
