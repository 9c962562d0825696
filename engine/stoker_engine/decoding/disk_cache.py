"""Keeps KV states on disk, so that a cached prefix survives a restart of the worker.

A file holds a header, the tokens as int32, llama.cpp's state and a checksum. A file that is
damaged, or is of another format or version, is a cache miss.
"""

import hashlib
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker_engine.runtime.host import available_memory
from stoker_engine.runtime.logs import log
from stoker_protocol.files import write_private

State = NDArray[np.uint8]

# Version 1 has the same layout, but its states do not always match their tokens.
_MAGIC = b"stoker-prefix-2\n"
_HEADER = struct.Struct("<16s32sII")  # Magic, key, count of tokens, shortest usable prefix.
_CHECKSUM = struct.Struct("<I")  # CRC-32 of all that is before it.
_MAX_FILES = 512
_MAX_UNWRITTEN_BYTES = 2**30
_MIN_FREE_BYTES = 2**30
# A token bucket limits the writes, so that a busy server does not wear out its disk.
_BURST_BYTES, _BYTES_PER_SECOND = 8 * 2**30, 8 * 2**20


@dataclass(frozen=True, eq=False)
class DiskEntry:
    """What the header of one cache file says."""

    path: Path
    key: bytes
    tokens: NDArray[np.int32]
    shortest: int
    """The fewest of its tokens that the state can be truncated to."""

    @property
    def header(self) -> bytes:
        return (
            _HEADER.pack(_MAGIC, self.key, len(self.tokens), self.shortest) + self.tokens.tobytes()
        )

    def match_length(self, key: bytes, tokens: NDArray[np.int32]) -> int:
        if key != self.key or tokens[:32].tobytes() != self.tokens[:32].tobytes():
            return 0
        length = min(len(tokens), len(self.tokens))
        differs = tokens[:length] != self.tokens[:length]
        length = int(differs.argmax()) if differs.any() else length
        return length if length >= self.shortest else 0


class DiskCache:
    """A folder of KV states with least-recently-used eviction. One thread does all its I/O."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, "disk")
        self._unwritten: dict[DiskEntry, int] = {}
        self._bucket_bytes, self._bucket_filled_at = float(_BURST_BYTES), time.monotonic()
        self._entries = {
            path: entry for path in folder.glob("*.state") if (entry := _read_entry(path))
        }
        self._thread.submit(self._trim, 0)

    def find(self, key: bytes, tokens: list[int]) -> tuple[int, DiskEntry | None]:
        """The entry that holds the longest prefix of these tokens, with that prefix's length."""
        wanted = np.array(tokens, np.int32)
        found = [(each.match_length(key, wanted), each) for each in list(self._entries.values())]
        return max(found, key=lambda each: (each[0], -len(each[1].tokens)), default=(0, None))

    def accepts(self, size: int) -> bool:
        """Whether a state of this many bytes may be written now."""
        now = time.monotonic()
        earned = (now - self._bucket_filled_at) * _BYTES_PER_SECOND
        self._bucket_bytes, self._bucket_filled_at = (
            min(self._bucket_bytes + earned, _BURST_BYTES),
            now,
        )
        # A state waits in host memory until it is written. One of any size may wait alone.
        unwritten = sum(list(self._unwritten.values()))
        room = _MAX_UNWRITTEN_BYTES - unwritten
        if size > room and not unwritten:
            room = available_memory() // 2
        return min(size, _BURST_BYTES) <= self._bucket_bytes and size <= min(room, self._max_bytes)

    def write(self, key: bytes, tokens: list[int], shortest: int, state: State) -> None:
        array = np.array(tokens, np.int32)
        name = hashlib.sha256(key + array.tobytes()).hexdigest()[:32]
        entry = DiskEntry(self._folder / f"{name}.state", key, array, shortest)
        self._bucket_bytes -= len(state)
        self._entries[entry.path], self._unwritten[entry] = entry, len(state)
        self._thread.submit(self._write, entry, state)

    def read(self, entry: DiskEntry, on_read: Callable[[State | None], object]) -> None:
        self._thread.submit(self._read, entry).add_done_callback(
            lambda done: on_read(None if done.exception() else done.result())
        )

    def flush(self, seconds: float) -> None:
        wait([self._thread.submit(lambda: None)], seconds)

    # The rest runs on the disk thread.

    def _write(self, entry: DiskEntry, state: State) -> None:
        header = entry.header
        size = len(header) + len(state) + _CHECKSUM.size
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if size > min(self._max_bytes, shutil.disk_usage(self._folder).free - _MIN_FREE_BYTES):
                raise OSError("there is no room for it")
            self._trim(size)
            checksum = _CHECKSUM.pack(zlib.crc32(state.data, zlib.crc32(header)))
            write_private(entry.path, [header, state.data, checksum])
        except OSError as cause:
            log.info("A prefix was not written to %s: %s", self._folder, cause)
            self._entries.pop(entry.path, None)
        else:
            for old in list(self._entries.values()):
                covered = entry.match_length(old.key, old.tokens) == len(old.tokens)
                if covered and old.path != entry.path and entry.shortest <= old.shortest:
                    self._remove(old.path)
        finally:
            del self._unwritten[entry]

    def _read(self, entry: DiskEntry) -> State | None:
        header, end = entry.header, -_CHECKSUM.size
        with suppress(OSError):
            data = np.fromfile(entry.path, np.uint8)
            intact = data[end:].tobytes() == _CHECKSUM.pack(zlib.crc32(data[:end].data))
            if intact and data[: len(header)].tobytes() == header:
                os.utime(entry.path)
                return data[len(header) : end]
        self._remove(entry.path)
        return None

    def _trim(self, needed: int) -> None:
        """Evict files until `needed` bytes fit, including those that other workers wrote."""
        files = []
        for path in [*self._folder.glob("*.state"), *self._folder.glob("*.partial")]:
            with suppress(OSError):
                files.append((path.stat(), path))
        files.sort(key=lambda each: -each[0].st_mtime_ns)
        for count, (stat, path) in enumerate(files, 1):
            needed += stat.st_size
            if needed > self._max_bytes or count >= _MAX_FILES:
                self._remove(path)

    def _remove(self, path: Path) -> None:
        self._entries.pop(path, None)
        with suppress(OSError):
            path.unlink()


def _read_entry(path: Path) -> DiskEntry | None:
    with suppress(OSError, struct.error, ValueError), path.open("rb") as file:
        magic, key, count, shortest = _HEADER.unpack(file.read(_HEADER.size))
        if magic == _MAGIC and 4 * count < path.stat().st_size:
            return DiskEntry(path, key, np.frombuffer(file.read(4 * count), np.int32), shortest)
    return None
