"""Decides which durable answers this worker runs: new ones, and those whose worker has gone."""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from stoker_engine.runtime.logs import log
from stoker_engine.server.context import ServerState
from stoker_engine.server.durable.journal import Claim, Entry, Identity, Journal, StoredRequest
from stoker_engine.server.durable.run import Run
from stoker_engine.server.session import Session
from stoker_protocol.errors import (
    AbortedError,
    AnswerNotFoundError,
    StokerError,
    WorkerCrashedError,
)

# A worker that runs out of memory can end as if an operator had killed it, which is no crash.
_MAX_RESTARTS = 20
_HAND_OVER_POLL_SECONDS = 0.25
_EXPIRY_POLL_SECONDS = 600.0


class DurableAnswers:
    """This worker's runs of durable answers. They belong to no lease."""

    def __init__(self, server: ServerState, tasks: TaskGroup) -> None:
        self._server, self._tasks = server, tasks
        self.journal = Journal(server.settings, server.worker_id, server.exit_log.stopped_workers)
        self._runs: dict[int, Run] = {}
        self._claiming = anyio.Lock()
        """Held from a claim until its run is listed, so that no answer gets two runs."""

    @property
    def runs(self) -> list[Run]:
        return [*self._runs.values()]

    @property
    def sessions(self) -> set[Session]:
        """These stand in for the clients that began the runs, in the limits and the scheduler."""
        return {run.session for run in self.runs}

    def run_of(self, entry: Entry) -> Run | None:
        return self._runs.get(entry.key)

    def identity_of(self, session: Session, namespace: str) -> Identity:
        """Whoever reaches a TCP port without a key must not see the answers of the home's user."""
        settings, key = self._server.settings, session.key[0]
        if settings.secret_key and key:
            return Identity(key, namespace)
        if settings.endpoint.startswith("tcp://"):
            return Identity("network" if self._server.remote else "loopback", namespace)
        return Identity("local", namespace)

    async def create(self, entry: Entry, request: StoredRequest, metadata: str | None) -> Entry:
        async with self._claiming:
            created = await self.journal.create(entry, request, metadata)
            if isinstance(created, Entry):
                return created
            try:
                self._start(created)
            except StokerError:
                with anyio.CancelScope(shield=True):
                    await self.journal.delete(entry.identity, entry.answer.name, entry.answer.id)
                raise
        return created.entry

    async def resume(self, entry: Entry, *, retry: bool = False) -> None:
        """Run the answer here if it is paused. `retry` also takes one that failed but may go on."""
        async with self._claiming:
            if self.run_of(entry) or self._server.draining:
                return
            if claim := await self.journal.claim(entry, retry=retry):
                try:
                    self._start(claim)
                except StokerError as error:
                    resumable = not isinstance(error, WorkerCrashedError)
                    with anyio.CancelScope(shield=True):
                        await self.journal.record_failure(claim.entry, error, resumable=resumable)

    async def cancel(self, entry: Entry) -> Entry:
        """The decode loop's ending is preferred, as it includes any text that was held back."""
        if (run := self.run_of(entry)) and run.stream.started:
            run.stream.interrupt()
            await run.ended.wait()
        async with self._claiming:
            entry = await self.journal.cancel(entry)
            self._stop(entry.key)
        return entry

    def cancel_soon(self, entry: Entry) -> None:
        async def cancel() -> None:
            try:
                await self.cancel(entry)
            except StokerError as error:
                log.warning("The durable answer %s is not cancelled: %s", entry.answer.id, error)

        self._tasks.start_soon(cancel)

    async def delete(self, identity: Identity, name: str, answer_id: str | None) -> None:
        async with self._claiming:
            self._stop(await self.journal.delete(identity, name, answer_id))

    async def maintain(self) -> None:
        """Continue what the earlier workers at this endpoint left, and delete expired answers."""
        try:
            await self._resume_unread()
        except StokerError as error:
            log.warning("No durable answer is continued: %s", error)
        while True:
            with suppress(StokerError):  # Whoever next uses the journal is told.
                await self.journal.expire()
            await anyio.sleep(_EXPIRY_POLL_SECONDS)

    async def _resume_unread(self) -> None:
        """The last worker may still be draining, and then its answers come over when it exits."""
        waiting = await self.journal.running_at_endpoint()
        while waiting:
            waiting = [entry for entry in waiting if not await self._try_to_resume(entry)]
            await anyio.sleep(_HAND_OVER_POLL_SECONDS)

    async def _try_to_resume(self, entry: Entry) -> bool:
        """Return False if the same living worker still has the answer."""
        try:
            await self.resume(entry)
            now, _ = await self.journal.read(entry, 0, 0)
        except AnswerNotFoundError:
            return True
        except StokerError as error:
            log.warning("The durable answer %s is skipped: %s", entry.answer.id, error)
            return True
        return not now.running or now.worker_id != entry.worker_id or bool(self.run_of(entry))

    def _start(self, claim: Claim) -> None:
        entry = claim.entry
        if entry.restarts >= _MAX_RESTARTS:
            message = f"{entry.restarts} workers have ended without adding to this answer"
            raise WorkerCrashedError(message)
        shared = (run.session for run in self.runs if run.entry.client == entry.client)
        session = next(shared, None) or Session(cache_scope=claim.request.cache_scope)
        self._runs[entry.key] = run = Run(self._server, self.journal, session, claim)
        self._tasks.start_soon(self._see_through, run)

    async def _see_through(self, run: Run) -> None:
        await run.run()
        del self._runs[run.entry.key]
        if run.session not in self.sessions:
            self._server.pool.release_owner(run.session)
        run.end()

    def _stop(self, key: int) -> None:
        if run := self._runs.get(key):
            run.stream.on_error(AbortedError("The answer was cancelled or deleted"))
