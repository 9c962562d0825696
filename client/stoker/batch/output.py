"""A batch's output file, which is also the only record of how far the batch has got.

Each line's `id` holds hashes of its model and its request. A later run can therefore tell which
requests have an answer, and whether it would be mixing the answers of two different batches.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
from filelock import FileLock, Timeout

from stoker.batch.requests import BatchRequest, BatchRequests
from stoker_protocol.errors import ConfigError

_ID = re.compile(r"batch_req_v1_(?P<model>\w{8})_(?P<request>\w{16})_\w+")
_LINE_START = b'{"id":"batch_req_'
_START_AGAIN = "Choose another --output, or delete this one to start again."


class BatchResponse(msgspec.Struct):
    """The HTTP response that a request got."""

    status_code: int
    request_id: str
    body: msgspec.Raw


class _OutputLine(msgspec.Struct):
    """One line of the output file. A failed request has its error in the response's body."""

    id: str
    custom_id: str
    response: BatchResponse
    error: None = None


class BatchOutput:
    """Reads the answers of earlier runs, and appends those of this run."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.answered = self.failed = 0
        """Both count earlier runs too. A failed request counts as answered."""
        self._path, self._file = path, file
        self._model = ""
        self._earlier_models: set[str] = set()

    def recover(self, requests: BatchRequests) -> None:
        """Mark the requests that have an answer, and remove a last line that was cut off."""
        self._file.seek(0)
        end, needs_newline = 0, False
        for number, data in enumerate(self._file, start=1):
            is_whole = data.endswith(b"\n")
            try:
                if data.strip():
                    self._count(number, msgspec.json.decode(data, type=_OutputLine), requests)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                # After a power cut, a file can end in zeros.
                if is_whole or not _LINE_START.startswith(data[: len(_LINE_START)].rstrip(b"\0")):
                    raise self._not_an_answer(number) from None
            else:
                end, needs_newline = end + len(data), not is_whole
        self._file.truncate(end)
        self._write(b"\n" * needs_newline)

    def set_model(self, digest: str) -> None:
        self._model = hashlib.sha256(digest.encode()).hexdigest()[:8]
        if self._earlier_models - {self._model}:
            raise ConfigError(f"{self._path} has answers from another model. {_START_AGAIN}")

    def append(self, request: BatchRequest, response: BatchResponse) -> None:
        line_id = f"batch_req_v1_{self._model}_{request.fingerprint}_{response.request_id}"
        self._write(msgspec.json.encode(_OutputLine(line_id, request.custom_id, response)) + b"\n")
        self.answered += 1
        self.failed += response.status_code != 200

    def _write(self, data: bytes) -> None:
        """Write past the file object's buffer, so that nothing is left in it after a failure."""
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as cause:
            raise OSError(f"Cannot write to {self._path}: {cause.strerror}") from None

    def _count(self, number: int, line: _OutputLine, requests: BatchRequests) -> None:
        if (hashes := _ID.fullmatch(line.id)) is None:
            raise self._not_an_answer(number)
        found = requests.find(line.custom_id)
        if not found or found[1] != hashes["request"]:
            change = f"is now different, on line {found[0]}" if found else "is gone"
            raise ConfigError(
                f"{requests.path} has changed since {self._path} was written: the request"
                f" {line.custom_id!r} {change}. {_START_AGAIN}"
            )
        if not requests.mark_answered(line.custom_id):
            raise ConfigError(f"{self._path}, line {number}: {line.custom_id!r} is answered twice")
        self._earlier_models.add(hashes["model"])
        self.answered += 1
        self.failed += line.response.status_code != 200

    def _not_an_answer(self, number: int) -> ConfigError:
        return ConfigError(
            f"{self._path}, line {number}: It is not an answer that `stoker batch` wrote. Choose"
            " another --output or, if the line is damaged, delete it to run its request again."
        )


@contextmanager
def open_output(path: Path) -> Iterator[BatchOutput]:
    """Open or create the file, and keep any other run from using it."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} must be a regular file, which a later run can read back")
    try:
        file = path.open("a+b")
    except OSError as cause:
        raise ConfigError(f"Cannot write to {path}: {cause.strerror}") from None
    real = path.resolve()
    try:
        with file, FileLock(real.with_name(f".{real.name}.lock"), timeout=0):
            yield BatchOutput(path, file)
            os.fsync(file.fileno())
    except Timeout:
        raise ConfigError(f"Another `stoker batch` is writing to {path}") from None
