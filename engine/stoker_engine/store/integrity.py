"""Reads an `integrity` value, and holds files to it."""

import base64
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker_engine.store.disk import Record, read_record, short_hash, write_record
from stoker_engine.store.report import Report
from stoker_protocol.errors import DownloadError, InvalidRequestError

_ALGORITHMS = {32: "sha256", 48: "sha384", 64: "sha512"}
_HEX = re.compile(r"(?:(sha\d+):)?([0-9a-f]+)", re.IGNORECASE)
_SRI = re.compile(r"(sha\d+)-([\w+/-]+)=*", re.IGNORECASE)
_BLOCK = 2**24


@dataclass(frozen=True)
class Integrity:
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
        if actual_hex != self.hex:
            expected, actual = self._spell(self.hex), self._spell(actual_hex)
            raise DownloadError(
                f"{filename} fails its integrity check: expected {expected}, found {actual}",
                expected=expected,
                actual=actual,
            )

    def _spell(self, digits: str) -> str:
        if self.is_sri:
            return f"{self.algorithm}-{base64.b64encode(bytes.fromhex(digits)).decode()}"
        return f"{self.algorithm}:{digits}"


def hash_file(path: Path, algorithm: str, tick: Callable[[], None]) -> str:
    """`tick` runs between blocks, so that a long read can be interrupted."""
    digest = hashlib.new(algorithm)
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            tick()
    return digest.hexdigest()


class _Hashed(Record):
    state: tuple[int, ...]
    hashes: dict[str, str]


class Verifier:
    """Remembers files' hashes, so that a file is read again only when it has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def check(self, path: Path, integrity: Integrity, report: Report) -> None:
        known = self._recall(path)
        if (algorithm := integrity.algorithm) not in known.hashes:
            known.hashes[algorithm] = hash_file(path, algorithm, lambda: report("load", 0, 1))
            self._keep(path, known)
        integrity.require(known.hashes[algorithm], str(path))

    def trust(self, path: Path, integrity: Integrity) -> None:
        """For a file that was checked as it arrived."""
        self._keep(path, _Hashed(_state(path), {integrity.algorithm: integrity.hex}))

    def forget(self, path: Path) -> None:
        self._record_path(path).unlink(missing_ok=True)

    def _recall(self, path: Path) -> _Hashed:
        known, state = read_record(self._record_path(path), _Hashed), _state(path)
        return known if known and known.state == state else _Hashed(state, {})

    def _keep(self, path: Path, known: _Hashed) -> None:
        with suppress(OSError):  # A full or read-only store only makes the next check slower.
            write_record(self._record_path(path), known)

    def _record_path(self, path: Path) -> Path:
        return self._folder / f"{short_hash(str(path.resolve()))}.json"


def _state(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns  # A copy can preserve the mtime.
