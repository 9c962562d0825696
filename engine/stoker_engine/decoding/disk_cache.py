"""Keeps KV states on disk, so that a cached prefix survives a restart of the worker.

A file holds a header, the tokens as int32, llama.cpp's state and a checksum. A file that is
damaged, or is of another format or version, is a cache miss.

The state of a segment file covers only the last of its tokens. It continues any file that holds the
tokens before those, so a prefix is restored from a chain of files.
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
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from stoker_engine.runtime.host import available_memory
from stoker_engine.runtime.logs import log
from stoker_protocol.files import write_private

State = NDArray[np.uint8]

MIN_TOKENS = 32
"""The shortest prefix that can be found."""

# Version 1 has the same layout, but its states do not always match their tokens.
_MAGIC = b"stoker-prefix-2\n"
_SEGMENT_MAGIC = b"stoker-segment-1"
_HEADER = struct.Struct("<16s32sII")  # Magic, key, count of tokens, shortest usable prefix.
_CHECKSUM = struct.Struct("<I")  # CRC-32 of all that is before it.
_MAX_FILES, _MAX_MAPPED_FILES = 2048, 64
_MAX_UNWRITTEN_BYTES = 2**30
_MIN_FREE_BYTES = 2**30
# A token bucket limits the writes, so that a busy server does not wear out its disk.
_BURST_BYTES, _BYTES_PER_SECOND = 8 * 2**30, 8 * 2**20
_SECONDS_TO_WRITE_BACK = 20  # Linux keeps new data only in memory for 30 s.


@dataclass(frozen=True, eq=False)
class DiskEntry:
    """What the header of one cache file says."""

    path: Path
    key: bytes
    tokens: NDArray[np.int32]
    shortest: int
    """The fewest of its tokens that the state can be truncated to."""
    is_segment: bool = False
    """Whether the state leaves out the first `shortest` tokens."""

    @property
    def start(self) -> int:
        return self.shortest if self.is_segment else 0

    @property
    def header(self) -> bytes:
        magic = _SEGMENT_MAGIC if self.is_segment else _MAGIC
        return (
            _HEADER.pack(magic, self.key, len(self.tokens), self.shortest) + self.tokens.tobytes()
        )

    @cached_property
    def head(self) -> bytes:
        return _head(self.key, self.tokens)

    def match_length(self, tokens: NDArray[np.int32]) -> int:
        length = min(len(tokens), len(self.tokens))
        differs = tokens[:length] != self.tokens[:length]
        length = int(differs.argmax()) if differs.any() else length
        return length if length >= self.shortest else 0

    def replaces(self, old: "DiskEntry") -> bool:
        covers = self.head == old.head and self.start <= old.start and self.shortest <= old.shortest
        return covers and old.path != self.path and self.match_length(old.tokens) == len(old.tokens)


Chain = tuple[DiskEntry, ...]
"""Entries to restore in order. Each replaces the tokens from its `start` on."""


class DiskCache:
    """A folder of KV states with least-recently-used eviction. One thread does all its I/O."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self.max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, "disk")
        self._unwritten: dict[DiskEntry, int] = {}
        self._bucket_bytes, self._bucket_filled_at = float(_BURST_BYTES), time.monotonic()
        self._refunds: SimpleQueue[int] = SimpleQueue()
        """The sizes of files that were deleted before the system would have flushed them."""
        self._spare_bytes = self._spare_files = 0
        """How much may be written before the folder must be measured again."""
        self._entries: dict[Path, DiskEntry] = {}
        self.scan()
        self._thread.submit(self._trim, 0)

    def scan(self) -> None:
        """Find the files that other workers have written. Call this only before the first write."""
        known = {path.name: entry for path, entry in list(self._entries.items())}
        with suppress(OSError):
            names = [name for name in os.listdir(self._folder) if name.endswith(".state")]
            found = (known.get(name) or _read_entry(self._folder / name) for name in names)
            self._entries = {entry.path: entry for entry in found if entry}

    def find(self, key: bytes, tokens: list[int]) -> tuple[int, Chain]:
        """The entries that hold the longest prefix of these tokens, with that prefix's length."""
        wanted = np.array(tokens, np.int32)
        head = _head(key, wanted)
        entries = [each for each in list(self._entries.values()) if each.head == head]
        entries.sort(key=lambda each: -each.start)
        length = 0
        chain: list[DiskEntry] = []
        while True:
            # An entry that loses here holds no more than the winner, so it is not needed later.
            reachable = []
            while entries and entries[-1].start <= length:
                reachable.append((entries[-1].match_length(wanted), entries.pop()))
            best = max(reachable, key=lambda each: (each[0], -len(each[1].tokens)), default=None)
            if best is None or best[0] <= length:
                return length, tuple(chain)
            length = best[0]
            chain.append(best[1])

    def touch(self, chain: Chain) -> None:
        """Mark a chain as used, so that its first files are not evicted while it grows."""
        self._thread.submit(_touch, chain)

    def accepts(self, size: int) -> bool:
        """Whether a state of this many bytes may be written now."""
        now = time.monotonic()
        earned = (now - self._bucket_filled_at) * _BYTES_PER_SECOND
        while not self._refunds.empty():
            earned += self._refunds.get()
        self._bucket_bytes, self._bucket_filled_at = (
            min(self._bucket_bytes + earned, _BURST_BYTES),
            now,
        )
        # A state waits in host memory until it is written. One of any size may wait alone.
        unwritten = sum(list(self._unwritten.values()))
        room = _MAX_UNWRITTEN_BYTES - unwritten
        if size > room and not unwritten:
            room = available_memory() // 2
        return min(size, _BURST_BYTES) <= self._bucket_bytes and size <= min(room, self.max_bytes)

    def write(
        self, key: bytes, tokens: list[int], shortest: int, state: State, *, segment: bool = False
    ) -> None:
        array = np.array(tokens, np.int32)
        name = hashlib.sha256(key + array.tobytes()).hexdigest()[:32]
        name += f"-{shortest}" if segment else ""
        entry = DiskEntry(self._folder / f"{name}.state", key, array, shortest, segment)
        self._bucket_bytes -= len(state)
        self._entries[entry.path], self._unwritten[entry] = entry, len(state)
        self._thread.submit(self._write, entry, state)

    def read(self, chain: Chain, on_read: Callable[[list[State]], object]) -> None:
        """Pass on the states of a chain, up to the first that cannot be read."""
        self._thread.submit(self._read_chain, chain).add_done_callback(
            lambda done: on_read([] if done.exception() else done.result())
        )

    def flush(self, seconds: float) -> None:
        wait([self._thread.submit(lambda: None)], seconds)

    # The rest runs on the disk thread.

    def _write(self, entry: DiskEntry, state: State) -> None:
        header = entry.header
        size = len(header) + len(state) + _CHECKSUM.size
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if size > min(self.max_bytes, shutil.disk_usage(self._folder).free - _MIN_FREE_BYTES):
                raise OSError("there is no room for it")
            self._trim(size)
            checksum = _CHECKSUM.pack(zlib.crc32(state.data, zlib.crc32(header)))
            write_private(entry.path, [header, state.data, checksum])
        except OSError as cause:
            log.info("A prefix was not written to %s: %s", self._folder, cause)
            self._entries.pop(entry.path, None)
        else:
            for old in filter(entry.replaces, list(self._entries.values())):
                with suppress(OSError):
                    stat = old.path.stat()
                    if old.is_segment and time.time() - stat.st_mtime < _SECONDS_TO_WRITE_BACK:
                        self._refunds.put(stat.st_size)
                self._remove(old.path)
        finally:
            del self._unwritten[entry]

    def _read_chain(self, chain: Chain) -> list[State]:
        states: list[State] = []
        for entry in chain:
            if (state := self._read(entry, mapped=len(states) < _MAX_MAPPED_FILES)) is None:
                break
            states.append(state)
        return states

    def _read(self, entry: DiskEntry, *, mapped: bool) -> State | None:
        """Mapping a file saves a copy in fresh memory, but holds a file descriptor."""
        header, end = entry.header, -_CHECKSUM.size
        with suppress(OSError, ValueError):  # An empty file cannot be mapped.
            path = entry.path
            data = np.memmap(path, np.uint8, "r") if mapped else np.fromfile(path, np.uint8)
            intact = data[end:].tobytes() == _CHECKSUM.pack(zlib.crc32(data[:end].data))
            if intact and data[: len(header)].tobytes() == header:
                return data[len(header) : end]
        self._remove(entry.path)
        return None

    def _trim(self, needed: int) -> None:
        """Evict files until `needed` bytes fit, including those that other workers wrote.

        Measuring the folder is slow, so this makes room for several writes at a time.
        """
        self._spare_bytes, self._spare_files = self._spare_bytes - needed, self._spare_files - 1
        if min(self._spare_bytes, self._spare_files) >= 0:
            return
        self._spare_bytes, self._spare_files = self.max_bytes // 64, _MAX_FILES // 16
        files, needed = [], needed + self._spare_bytes
        for path in [*self._folder.glob("*.state"), *self._folder.glob("*.partial")]:
            with suppress(OSError):
                files.append((path.stat(), path))
        files.sort(key=lambda each: -each[0].st_mtime_ns)
        for count, (stat, path) in enumerate(files, 1):
            needed += stat.st_size
            if needed > self.max_bytes or count + self._spare_files >= _MAX_FILES:
                self._remove(path)

    def _remove(self, path: Path) -> None:
        self._entries.pop(path, None)
        with suppress(OSError):
            path.unlink()


def _head(key: bytes, tokens: NDArray[np.int32]) -> bytes:
    """Only entries with the same head are compared token by token."""
    return key + tokens[:MIN_TOKENS].tobytes()


def _touch(chain: Chain) -> None:
    for entry in reversed(chain):  # The last entry, which no other needs, is evicted first.
        with suppress(OSError):
            os.utime(entry.path)


def _read_entry(path: Path) -> DiskEntry | None:
    with suppress(OSError, struct.error, ValueError), path.open("rb") as file:
        magic, key, count, shortest = _HEADER.unpack(file.read(_HEADER.size))
        if magic in (_MAGIC, _SEGMENT_MAGIC) and 4 * count < path.stat().st_size:
            tokens = np.frombuffer(file.read(4 * count), np.int32)
            return DiskEntry(path, key, tokens, shortest, magic == _SEGMENT_MAGIC)
    return None
