"""Reads and checks a batch's input file, and tracks which of its requests have an answer."""

import hashlib
import io
import json
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stoker_protocol.codec import decode_json, validate
from stoker_protocol.errors import ConfigError, InvalidRequestError
from stoker_protocol.settings import Limits

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank")

_MAX_LINE_LENGTH = 64 * 2**20
_LIMITS = Limits(max_nesting=256)  # A body that is too deep for the worker fails alone.
# The command line chooses the model, and every request is answered whole, in the background.
_OVERRIDDEN_FIELDS = ("model", "priority", "stream", "stream_options", "background")


class _InputLine(msgspec.Struct):
    """One line of the input file."""

    custom_id: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
    url: str
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"


class BatchRequest(NamedTuple):
    """A request, as it is sent."""

    custom_id: str
    url: str
    body: bytes
    fingerprint: str
    """A hash of the URL and the body, which shows whether an answer is to this same request."""


class BatchRequests:
    """A copy of the input in a temporary database, which SQLite moves to disk as it grows.

    Memory therefore stays bounded, the input can be a pipe, and editing it does not affect a run.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._database = sqlite3.connect("")
        self._database.executescript(
            "CREATE TABLE requests (line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE,"
            " fingerprint TEXT, url TEXT, body BLOB);"
            "CREATE TABLE answered (custom_id TEXT PRIMARY KEY) WITHOUT ROWID;"
        )

    def read(self) -> None:
        """Read the whole input. A line that is not a request raises `ConfigError`."""
        number = 0
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                # Bytes that are not text fail later, when the number of their line is known.
                text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
                for line in iter(partial(text.readline, _MAX_LINE_LENGTH), ""):
                    number += 1
                    if line.strip():
                        self._add(number, _parse(line))
        except OSError as cause:
            raise ConfigError(f"Cannot read {self.path}: {cause.strerror}") from None
        except sqlite3.OperationalError as cause:
            raise ConfigError(f"Cannot copy {self.path} to a temporary file: {cause}") from None
        except UnicodeError:
            raise ConfigError(f"{self.path}, line {max(number, 1)}: It is not UTF-8 text") from None
        except InvalidRequestError as error:
            raise ConfigError(f"{self.path}, line {number}: {error}") from None
        if not self.count:
            raise ConfigError(f"{self.path} has no requests")

    def find(self, custom_id: str) -> tuple[int, str] | None:
        """Return the line number and the fingerprint of a request."""
        query = "SELECT line, fingerprint FROM requests WHERE custom_id = ?"
        found: tuple[int, str] | None = self._database.execute(query, [custom_id]).fetchone()
        return found

    def mark_answered(self, custom_id: str) -> bool:
        """Record an earlier run's answer. Returns False if the request already had one."""
        query = "INSERT OR IGNORE INTO answered VALUES (?)"
        return bool(self._database.execute(query, [custom_id]).rowcount)

    def unanswered(self) -> Iterator[BatchRequest]:
        query = (
            "SELECT custom_id, url, body, fingerprint FROM requests"
            " WHERE custom_id NOT IN answered ORDER BY line"
        )
        return map(BatchRequest._make, self._database.execute(query))

    def close(self) -> None:
        self._database.close()

    def _add(self, number: int, request: BatchRequest) -> None:
        if earlier := self.find(request.custom_id):
            raise InvalidRequestError(f"Line {earlier[0]} has the same `custom_id`")
        row = (number, request.custom_id, request.fingerprint, request.url, request.body)
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", row)
        self.count += 1


def _parse(text: str) -> BatchRequest:
    if len(text) >= _MAX_LINE_LENGTH:
        raise InvalidRequestError(f"It is over the limit of {_MAX_LINE_LENGTH:,} characters")
    try:
        fields = decode_json(text.encode(), _LIMITS)
    except InvalidRequestError as error:
        problem = error.message.replace("The body", "It", 1)
        raise InvalidRequestError(f"{problem}. Each line must be one whole JSON object.") from None
    line = validate(fields, _InputLine)
    if line.url not in URLS:
        raise InvalidRequestError(f"`url` must be one of {', '.join(URLS)}")
    body = msgspec.json.encode({k: v for k, v in line.body.items() if k not in _OVERRIDDEN_FIELDS})
    fingerprint = hashlib.sha256(line.url.encode() + body).hexdigest()[:16]
    return BatchRequest(line.custom_id, line.url, body, fingerprint)
