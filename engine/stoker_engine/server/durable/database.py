"""The journal's SQLite file: its schema, transactions and checksums, and its workers' locks.

Every worker of one home shares the file. In each worker, one thread at a time uses it.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from stoker_protocol.errors import JournalError

if TYPE_CHECKING:
    from filelock import BaseFileLock

T = TypeVar("T")

VERSION = 1
_BUSY_SECONDS = 10.0
_CHECKSUM_BYTES = 4
# Keys start at random, so that a new file repeats no key that a running worker still knows.
_SCHEMA = """
CREATE TABLE answers (
    key INTEGER PRIMARY KEY AUTOINCREMENT, identity TEXT NOT NULL, name TEXT NOT NULL,
    running INTEGER NOT NULL DEFAULT 1, expires REAL NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0, entry BLOB, UNIQUE (identity, name));
INSERT INTO sqlite_sequence VALUES ('answers', abs(random() / 4));
CREATE INDEX answers_by_expiry ON answers (expires);
CREATE INDEX running_answers ON answers (key) WHERE running;
CREATE TABLE requests (
    answer INTEGER PRIMARY KEY REFERENCES answers ON DELETE CASCADE, request BLOB, metadata BLOB);
CREATE TABLE batches (
    answer INTEGER REFERENCES answers ON DELETE CASCADE, first INTEGER, chunks BLOB,
    PRIMARY KEY (answer, first))
"""
_PRAGMAS = (
    "auto_vacuum = FULL",  # A deletion shrinks the file.
    "journal_mode = WAL",
    "synchronous = FULL",  # A client is shown only what would survive a power cut.
    "fullfsync = ON",  # On macOS, a plain fsync does not reach the disk.
    "secure_delete = ON",
    "foreign_keys = ON",
)
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class DamagedRecordError(Exception):
    """A stored value is missing, or does not match its checksum."""


def pack(value: object, *place: object) -> bytes:
    """Encode a value with a checksum, as SQLite has none. The checksum also covers its `place`."""
    data = msgspec.msgpack.encode(value)
    return _checksum(data, place) + data


def unpack(stored: Any, kind: type[T], *place: object) -> T:
    if isinstance(stored, bytes):
        data = stored[_CHECKSUM_BYTES:]
        if stored.startswith(_checksum(data, place)):
            with suppress(msgspec.DecodeError):
                return msgspec.msgpack.decode(data, type=kind)
    raise DamagedRecordError


def _checksum(data: bytes, place: tuple[object, ...]) -> bytes:
    return zlib.crc32(data, zlib.crc32(repr(place).encode())).to_bytes(_CHECKSUM_BYTES)


class Database:
    """One worker's connection to the journal. The file is created by its first write."""

    def __init__(self, folder: Path, worker_id: str) -> None:
        self.path = folder / "answers.sqlite3"
        self._locks, self._worker_id = folder / "workers", worker_id
        self._connection: sqlite3.Connection | None = None
        self._opened_file: os.stat_result | None = None
        self._own_lock: BaseFileLock | None = None

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._as_journal_error():
            connection = self._connect()
            with connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection

    def erase_log(self) -> None:
        """Empty the write-ahead log, which still holds the text of deleted answers."""
        with self._as_journal_error():
            self._connect().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def register_worker(self) -> None:
        """Take the lock that shows this worker to be alive. Call this in a write transaction."""
        if not (self._own_lock and os.path.exists(self._own_lock.lock_file)):
            self._locks.mkdir(mode=0o700, exist_ok=True)
            for path in self._locks.iterdir():
                if not self.is_alive(path.stem):
                    path.unlink(missing_ok=True)
            (lock := self._lock_of(self._worker_id)).acquire()
            self._own_lock = lock

    def is_alive(self, worker_id: str) -> bool:
        """The system releases a lock when its process ends, so this depends on no clock or pid."""
        from filelock import Timeout

        lock = self._lock_of(worker_id)
        try:
            if os.path.exists(lock.lock_file):
                with lock:
                    pass
        except Timeout:
            return True
        return False

    def _lock_of(self, worker_id: str) -> "BaseFileLock":
        from filelock import FileLock

        path = self._locks / f"{worker_id}.lock"
        return FileLock(path, timeout=0, mode=0o600, thread_local=False)

    def _connect(self) -> sqlite3.Connection:
        """Open the file again if it was deleted or replaced, as writes to the old one are lost."""
        if self._connection and self._opened_file:
            with suppress(FileNotFoundError):
                if os.path.samestat(self.path.stat(), self._opened_file):
                    return self._connection
        self._close()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite would let others read a file that it creates. Its log gets the file's permissions.
        self.path.touch(mode=0o600)
        self._connection = connection = sqlite3.connect(
            self.path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            [(version,)] = connection.execute("PRAGMA user_version")
            if version > VERSION:
                raise JournalError(
                    f"The journal {self.path} has version {version}, and this Stoker reads"
                    f" {VERSION}. Upgrade Stoker."
                )
            if not version:
                for statement in (*_SCHEMA.split(";"), f"PRAGMA user_version = {VERSION}"):
                    connection.execute(statement)
        self._opened_file = self.path.stat()
        return connection

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._opened_file = None

    @contextmanager
    def _as_journal_error(self) -> Iterator[None]:
        try:
            yield
        except JournalError:
            raise
        except (sqlite3.Error, OSError) as cause:
            self._close()
            message = f"The journal {self.path} cannot be used: {cause}"
            if getattr(cause, "sqlite_errorcode", 0) & 0xFF in _DAMAGE_CODES:
                message += ". It is damaged: delete its folder to begin a new one."
            raise JournalError(message) from None
