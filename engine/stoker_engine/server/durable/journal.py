"""The journal of durable answers: each one's request, state and chunks.

Each public method is one transaction, and runs on a thread. A client is given a chunk only after
it is committed here, so no later worker can generate a different one in its place.
"""

import hashlib
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import anyio
import msgspec
from msgspec import Struct

from stoker_engine.runtime.logs import log
from stoker_engine.server.durable.database import DamagedRecordError, Database, pack, unpack
from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.codec import throw
from stoker_protocol.completions import ChatCompletionChunk, Chunk, CompletionChunk, Usage
from stoker_protocol.errors import (
    AbortedError,
    AnswerNotFoundError,
    InvalidRequestError,
    JournalError,
    StokerError,
    WorkerCrashedError,
)
from stoker_protocol.messages import CRASHES_TO_RUN_ALONE, Resume, ResumedChoice
from stoker_protocol.options import CatalogueEntry, ChatOptions
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import DurableAnswer, ErrorInfo, StreamInfo
from stoker_protocol.settings import WorkerSettings

P = ParamSpec("P")
T = TypeVar("T")


class Identity(NamedTuple):
    """Whose answer it is. Each identity has its own names."""

    owner: str
    """The client's CURVE key, or else the kind of endpoint that it came through."""
    namespace: str

    def __str__(self) -> str:
        return f"{self.owner} {self.namespace}"


class StoredRequest(Struct):
    """What a worker needs to generate an answer without its client."""

    chat: ChatCompletionRequest | None
    text: CompletionRequest | None
    options: ChatOptions
    catalogue: list[CatalogueEntry]
    """The entries of the client's catalogue that the model's name depends on."""
    cache_scope: str

    @property
    def body(self) -> Body:
        body = self.chat or self.text
        assert body
        return body


class Entry(Struct):
    """An answer's state, which is written again with each batch of its chunks."""

    identity: Identity
    answer: DurableAnswer
    client: str
    """Stands for the client that began it, whose share of the model it uses."""
    key: int = 0
    fingerprint: bytes = b""
    """The hash of its model's name and its request."""
    worker_id: str = ""
    """The worker that last ran it. No other may add chunks."""
    endpoint: str = ""
    """That worker's endpoint. The next worker there continues it unasked."""
    info: StreamInfo | None = None
    error: ErrorInfo | None = None
    restarts: int = 0
    """How many workers have ended since its last chunk."""
    crashes: int = 0
    """How many of those it may have crashed."""
    may_be_crash_cause: bool = True
    """This is false while a suspect waits for its turn to run alone."""

    @property
    def running(self) -> bool:
        return self.answer.status == "running"


class Claim(NamedTuple):
    """An answer that this worker must now run."""

    entry: Entry
    request: StoredRequest
    resume: Resume


def _on_thread(
    method: Callable[Concatenate["Journal", P], T],
) -> Callable[Concatenate["Journal", P], Awaitable[T]]:
    """A cancelled caller waits for a method that has begun, and so always learns its result."""

    @wraps(method)
    async def run(journal: "Journal", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        work = partial(method, journal, *arguments, **keywords)
        return await anyio.to_thread.run_sync(work, limiter=journal.thread)

    return run


class Journal:
    """The durable answers of one home, as one of its workers sees them."""

    def __init__(self, settings: WorkerSettings, worker_id: str, stopped: frozenset[str]) -> None:
        """`stopped` has the earlier workers at this endpoint that ended without a crash."""
        self._database = Database(Path(settings.home, "journal"), worker_id)
        self._limits, self._endpoint = settings.journal, settings.endpoint
        self._worker_id, self._stopped = worker_id, stopped
        self.thread = anyio.CapacityLimiter(1)

    # Reading.

    @_on_thread
    def find(self, identity: Identity, name: str, answer_id: str | None) -> Entry:
        with self._named(identity, name, answer_id, write=False) as (db, entry):
            [metadata] = _one(db, "SELECT metadata FROM requests WHERE answer = ?", entry.key)
            entry.answer.metadata = unpack(metadata, list[str | None], entry.key)[0]
            return self._marked_if_paused(entry)

    @_on_thread
    def answers_of(self, identity: Identity) -> list[DurableAnswer]:
        entries = self._entries("identity = ?", str(identity))
        return [self._marked_if_paused(entry).answer for entry in entries]

    @_on_thread
    def running_at_endpoint(self) -> list[Entry]:
        return [entry for entry in self._entries("running") if entry.endpoint == self._endpoint]

    @_on_thread
    def read(self, known: Entry, after: int, limit: int) -> tuple[Entry, list[Chunk]]:
        """Return the answer's current state, and about `limit` of its chunks."""
        with self._current(known, write=False) as (db, entry):
            return entry, _read_chunks(db, entry, after, limit)

    # Beginning and ending an answer.

    @_on_thread
    def create(self, entry: Entry, request: StoredRequest, metadata: str | None) -> Claim | Entry:
        """Journal a request. If it is already there under its name, return that entry instead."""
        name, body = entry.answer.name, msgspec.structs.replace(request.body, stream=False)
        encoded = msgspec.msgpack.encode([entry.answer.model_id, body])
        entry.fingerprint = hashlib.sha256(encoded).digest()
        self._expire()
        with _naming_damage(name), self._database.transaction(write=True) as db:
            if earlier := _select(db, entry.identity, name):
                if not _has_freed_its_name(earlier):
                    return _check_same_request(earlier, entry)
                db.execute("DELETE FROM answers WHERE key = ?", [earlier.key])
            insert = "INSERT INTO answers (identity, name) VALUES (?, ?)"
            entry.key = key = db.execute(insert, [str(entry.identity), name]).lastrowid or 0
            stored = (pack(request, key), pack([metadata], key))
            db.execute("INSERT INTO requests VALUES (?, ?, ?)", [key, *stored])
            self._take(entry)
            self._count_bytes(db, entry, sum(map(len, stored)))
            self._save(db, entry)
        return Claim(entry, request, Resume(created=int(entry.answer.created)))

    @_on_thread
    def claim(self, known: Entry, *, retry: bool) -> Claim | None:
        """Take over a paused answer. With `retry`, also one whose failure may have passed.

        The caller must not be running the answer.
        """

        def is_free(entry: Entry) -> bool:
            if not entry.running:
                return retry and entry.answer.resumable
            return entry.worker_id == self._worker_id or not self._is_alive(entry)

        with self._current(known, write=True) as (db, entry):
            if not is_free(entry):
                return None
            if entry.running and entry.worker_id != self._worker_id:
                self._count_restart(entry)
            entry.answer.status, entry.answer.reason, entry.error = "running", None, None
            self._take(entry)
            self._save(db, entry)
            return Claim(entry, _read_request(db, entry), _resume_of(db, entry))

    @_on_thread
    def cancel(self, known: Entry) -> Entry:
        """End an answer with the chunks that it has. A worker that is running it then stops."""
        with self._current(known, write=True) as (db, entry):
            if (answer := entry.answer).resumable:
                body, choices = _read_request(db, entry).body, _resume_of(db, entry).choices
                writer = ChunkWriter(answer.id, body, answer.model_id, int(answer.created))
                usage = Usage.of(entry.info.prompt_tokens if entry.info else 0, answer.tokens)
                self._append(db, entry, writer.write_aborted(choices, usage))
                answer.status, answer.reason, entry.error = "cancelled", None, None
                self._save(db, entry)
            return entry

    @_on_thread
    def delete(self, identity: Identity, name: str, answer_id: str | None) -> int:
        """Return the deleted answer's key. Without `answer_id`, a damaged one can be deleted."""
        if not os.path.exists(self._database.path):
            raise _not_found(name)
        with _naming_damage(name), self._database.transaction(write=True) as db:
            query = "SELECT key FROM answers WHERE identity = ? AND name = ?"
            row = db.execute(query, [str(identity), name]).fetchone()
            if answer_id:
                _check_found(_select(db, identity, name), name, answer_id)
            if row is None:
                raise _not_found(name)
            db.execute("DELETE FROM answers WHERE key = ?", row)
        self._database.erase_log()
        return int(row[0])

    @_on_thread
    def expire(self) -> None:
        self._expire()

    # The worker that runs an answer calls these. They raise once the answer is no longer its own.

    @_on_thread
    def record_start(self, known: Entry, info: StreamInfo) -> Entry:
        with self._own(known) as (_, entry):
            entry.info = entry.info or info
            return entry

    @_on_thread
    def record_turn(self, known: Entry) -> None:
        """The suspect is about to run alone, so the next crash counts against it."""
        with self._own(known) as (_, entry):
            entry.may_be_crash_cause = True

    @_on_thread
    def record_chunks(self, known: Entry, chunks: list[Chunk]) -> Entry:
        with self._own(known) as (db, entry):
            entry.restarts, entry.crashes, entry.may_be_crash_cause = 0, 0, True
            self._append(db, entry, chunks)
            return entry

    @_on_thread
    def record_failure(self, known: Entry, error: StokerError, *, resumable: bool) -> None:
        with self._own(known) as (_, entry):
            entry.error, answer = throw("", error).content, entry.answer
            answer.status, answer.reason = "failed", entry.error.message
            answer.resumable = resumable

    # The rest runs on the thread of a public method.

    @contextmanager
    def _named(
        self, identity: Identity, name: str, answer_id: str | None, *, write: bool
    ) -> Iterator[tuple[sqlite3.Connection, Entry]]:
        if not os.path.exists(self._database.path):
            raise _not_found(name)
        with _naming_damage(name), self._database.transaction(write=write) as db:
            entry = _check_found(_select(db, identity, name), name, answer_id)
            if self._has_expired(entry):
                raise _not_found(name)
            yield db, entry

    @contextmanager
    def _current(self, known: Entry, *, write: bool) -> Iterator[tuple[sqlite3.Connection, Entry]]:
        name = known.answer.name
        with self._named(known.identity, name, known.answer.id, write=write) as (db, entry):
            if entry.key != known.key:
                raise _not_found(name)
            yield db, entry

    @contextmanager
    def _own(self, known: Entry) -> Iterator[tuple[sqlite3.Connection, Entry]]:
        with self._current(known, write=True) as (db, entry):
            is_own = entry.running and entry.worker_id == self._worker_id
            if not is_own or entry.answer.chunks != known.answer.chunks:
                raise AbortedError("Another worker has ended or taken over the answer")
            yield db, entry
            self._save(db, entry)

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        if not os.path.exists(self._database.path):
            return []
        query = f"SELECT key, identity, name, entry FROM answers WHERE {condition} ORDER BY key"
        with self._database.transaction(write=False) as db:
            rows = db.execute(query, values).fetchall()
        entries = []
        for *place, stored in rows:
            try:
                entries.append(unpack(stored, Entry, *place))
            except DamagedRecordError:
                log.warning("Skipped the durable answer %r, which is damaged", place[-1])
        return [entry for entry in entries if not self._has_expired(entry)]

    def _is_alive(self, entry: Entry) -> bool:
        """Whether a living worker is running the answer."""
        is_own = entry.worker_id == self._worker_id
        return entry.running and (is_own or self._database.is_alive(entry.worker_id))

    def _has_expired(self, entry: Entry) -> bool:
        """A running answer never expires, so a jump of the clock cannot cut one short."""
        return entry.answer.expires < time.time() and not self._is_alive(entry)

    def _marked_if_paused(self, entry: Entry) -> Entry:
        if entry.running and not self._is_alive(entry):
            entry.answer.status = "paused"
        return entry

    def _take(self, entry: Entry) -> None:
        self._database.register_worker()
        entry.worker_id, entry.endpoint = self._worker_id, self._endpoint

    def _count_restart(self, entry: Entry) -> None:
        """Only a worker at the same endpoint knows whether the last one crashed."""
        if entry.endpoint == self._endpoint:
            entry.restarts += 1
            entry.crashes += entry.may_be_crash_cause and entry.worker_id not in self._stopped
        entry.may_be_crash_cause = entry.crashes < CRASHES_TO_RUN_ALONE

    def _append(self, db: sqlite3.Connection, entry: Entry, chunks: list[Chunk]) -> None:
        answer, choices = entry.answer, [choice for chunk in chunks for choice in chunk.choices]
        if usage := chunks[-1].usage:
            aborted = any(choice.finish_reason == "abort" for choice in choices)
            answer.status, answer.resumable = "cancelled" if aborted else "completed", False
            usage.extra.e2e_latency_s = max(time.time() - answer.created, 0)  # Over all workers.
        stored = pack(chunks, entry.key, answer.chunks)
        db.execute("INSERT INTO batches VALUES (?, ?, ?)", [entry.key, answer.chunks, stored])
        answer.chunks += len(chunks)
        answer.tokens += sum(len(choice.tokens) for choice in choices)
        self._count_bytes(db, entry, len(stored))

    def _save(self, db: sqlite3.Connection, entry: Entry) -> None:
        entry.answer.expires = time.time() + self._limits.ttl_seconds
        stored = pack(entry, entry.key, str(entry.identity), entry.answer.name)
        update = "UPDATE answers SET running = ?, expires = ?, entry = ? WHERE key = ?"
        db.execute(update, [entry.running, entry.answer.expires, stored, entry.key])

    def _count_bytes(self, db: sqlite3.Connection, entry: Entry, size: int) -> None:
        """Make room at the cost of the identity that holds the most, or else of the writer."""
        db.execute("UPDATE answers SET bytes = bytes + ? WHERE key = ?", [size, entry.key])
        limit, evicted = self._limits.max_bytes, 0
        while entry.answer.resumable and _used_bytes(db) > limit:  # An answer may always end.
            [largest] = _one(db, _LARGEST_IDENTITY)
            if not db.execute(_EVICT_OLDEST, [largest, str(entry.identity), entry.key]).rowcount:
                message = f"The journal has reached its limit of {limit} bytes (journal.max_bytes)"
                raise JournalError(message, limit=limit)
            evicted += 1
        if evicted:
            log.warning("Deleted %d ended durable answers to stay in journal.max_bytes", evicted)

    def _expire(self) -> None:
        if not os.path.exists(self._database.path):
            return
        expired = []
        with self._database.transaction(write=True) as db:
            query = "SELECT key, identity, name, entry FROM answers WHERE expires < ?"
            for *place, stored in db.execute(query, [time.time()]).fetchall():
                with suppress(DamagedRecordError):
                    if not self._has_expired(unpack(stored, Entry, *place)):
                        continue
                expired.append(place[:1])
            db.executemany("DELETE FROM answers WHERE key = ?", expired)
        if expired:
            log.info("Deleted %d durable answers that have expired", len(expired))
            self._database.erase_log()


_LARGEST_IDENTITY = "SELECT identity FROM answers GROUP BY identity ORDER BY sum(bytes) DESC"
_EVICT_OLDEST = """
DELETE FROM answers WHERE key = (
    SELECT key FROM answers WHERE identity IN (?1, ?2) AND NOT running AND key != ?3
    ORDER BY identity != ?1, key LIMIT 1)
"""


def _one(db: sqlite3.Connection, query: str, *values: object) -> tuple[Any, ...]:
    if (row := db.execute(query, values).fetchone()) is None:
        raise DamagedRecordError
    return tuple(row)


def _used_bytes(db: sqlite3.Connection) -> int:
    pragmas = ("page_count", "freelist_count", "page_size")
    pages, free, size = (int(db.execute(f"PRAGMA {each}").fetchone()[0]) for each in pragmas)
    return (pages - free) * size


def _select(db: sqlite3.Connection, identity: Identity, name: str) -> Entry | None:
    query = "SELECT key, entry FROM answers WHERE identity = ? AND name = ?"
    row = db.execute(query, [str(identity), name]).fetchone()
    return unpack(row[1], Entry, row[0], str(identity), name) if row else None


def _read_request(db: sqlite3.Connection, entry: Entry) -> StoredRequest:
    [stored] = _one(db, "SELECT request FROM requests WHERE answer = ?", entry.key)
    return unpack(stored, StoredRequest, entry.key)


def _read_chunks(db: sqlite3.Connection, entry: Entry, after: int, limit: int) -> list[Chunk]:
    """Read whole batches, from the one that holds chunk number `after`."""
    kind: type[list[Any]] = (
        list[ChatCompletionChunk] if entry.answer.chat else list[CompletionChunk]
    )
    query = """SELECT first, chunks FROM batches WHERE answer = ? AND first <= ?
        ORDER BY first DESC LIMIT 1"""
    chunks: list[Chunk] = []
    while (position := after + len(chunks)) < entry.answer.chunks and len(chunks) < limit:
        first, stored = _one(db, query, entry.key, position)
        batch = unpack(stored, kind, entry.key, first)
        if position >= first + len(batch):
            raise DamagedRecordError
        chunks += batch[position - first :]
    return chunks


def _resume_of(db: sqlite3.Connection, entry: Entry) -> Resume:
    """Return the `resume` that a client would send if it had received the journaled chunks."""
    answer = entry.answer
    choices, position = [ResumedChoice([]) for _ in range(answer.choices)], 0
    while chunks := _read_chunks(db, entry, position, 1):
        position += len(chunks)
        for choice in (choice for chunk in chunks for choice in chunk.choices):
            choices[choice.index].tokens += [token.id for token in choice.tokens]
            choices[choice.index].finished |= choice.finish_reason is not None
    resume = Resume(None, int(answer.created), None, None, position, choices, entry.crashes)
    if info := entry.info:
        resume.seed, resume.digest, resume.sampling = info.seed, info.digest, info.sampling
        resume.context_size = info.context_size
    return resume


def _has_freed_its_name(entry: Entry) -> bool:
    """A request that failed before its first chunk may be corrected, unless it crashes workers."""
    error = entry.error
    return bool(error and error.name != WorkerCrashedError.__name__ and not entry.answer.chunks)


def _check_same_request(earlier: Entry, new: Entry) -> Entry:
    if earlier.fingerprint != new.fingerprint:
        raise InvalidRequestError(
            f"The name {new.answer.name!r} belongs to the answer to another request. Delete that"
            " answer, or use another name.",
            param="durable",
        )
    return earlier


def _check_found(entry: Entry | None, name: str, answer_id: str | None) -> Entry:
    if entry is None or answer_id not in (None, entry.answer.id):
        raise _not_found(name)
    return entry


def _not_found(name: str) -> AnswerNotFoundError:
    message = f"There is no durable answer {name!r}. It may have expired or been deleted."
    return AnswerNotFoundError(message)


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except DamagedRecordError:
        message = f"The durable answer {name!r} is damaged in the journal, and can only be deleted"
        raise JournalError(message) from None
