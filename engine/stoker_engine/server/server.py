"""Connects the socket to the dispatcher, and keeps the operator's models loaded."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.logs import TRACE, log, request_extra
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.context import LoadContext, ServerState
from stoker_engine.server.dispatcher import SHUTTING_DOWN, Dispatcher
from stoker_engine.server.durable.answers import DurableAnswers
from stoker_engine.server.request import PendingRequest
from stoker_engine.server.request_decoder import RequestDecoder
from stoker_engine.server.router import Peer, Router
from stoker_engine.server.session import Session
from stoker_protocol.codec import Encoding, throw
from stoker_protocol.errors import AccessDeniedError, StokerError
from stoker_protocol.messages import CustomRequest, WorkerRequest
from stoker_protocol.options import CatalogueEntry, ChatOptions, with_defaults
from stoker_protocol.settings import WorkerSettings

_KEY_REVOKED = "This client's key is no longer allowed"


class Server:
    """Serves clients from the moment that it is constructed."""

    def __init__(
        self,
        settings: WorkerSettings,
        decode_loop: DecodeLoop,
        open_pool: Callable[[], ModelPool],
        tasks: TaskGroup,
    ) -> None:
        self._router = router = Router(settings)
        self.state = ServerState(settings, decode_loop, open_pool, remote=router.binding.remote)
        self.state.answers = DurableAnswers(self.state, tasks)
        self.operator_models = OperatorModels(self.state)
        self._dispatcher = Dispatcher(self.state, tasks, self._check_drained)
        self._drained = anyio.Event()
        decoder = RequestDecoder(router, settings.limits, tasks, self._on_request)
        tasks.start_soon(router.run, decoder.on_frames)
        log.info("Worker %d listens at %s", os.getpid(), router.binding.endpoint)

    def set_allowed_keys(self, keys: list[str], operators: list[str]) -> None:
        """Replace the allow-list. Open answers continue, unless their client's key is revoked."""
        allowed = self._router.binding.allowed_keys
        allowed.intersection_update(keys)  # The authenticator thread reads this same set.
        allowed.update(keys)
        self.state.operator_keys = frozenset(operators)
        for session in self.state.sessions:
            if not self._is_allowed(session.key[0]):
                session.fail_unanswered(AccessDeniedError(_KEY_REVOKED))
                self.state.sessions.end(session)
        for run in self.state.answers.runs:
            if not self._is_allowed(run.entry.identity.owner):
                self.state.answers.cancel_soon(run.entry)

    def tick(self, seconds: float) -> None:
        """Do the periodic work. `seconds` have passed since the last call."""
        self._router.binding.restore_file()
        self.state.pool.evict_expired()
        self.state.quarantine.expire()
        self.state.sessions.tick(seconds)
        self.state.suspensions.tick(seconds)
        self._report_suspension()
        self._check_drained()

    async def drain(self) -> None:
        """Refuse new work, and return once the connected clients have all their answers."""
        self.state.draining = True
        self._check_drained()
        await self._drained.wait()

    @property
    def runs_plugin_call(self) -> bool:
        requests = (each.request for session in self.state.sessions for each in session.queued)
        return any(isinstance(each.message, CustomRequest) for each in requests)

    def close(self) -> None:
        """Tell the clients, so that they resume on the next worker and do not count a crash."""
        self._report_suspension()
        for session in self.state.sessions:
            session.fail_unanswered(SHUTTING_DOWN)
        self._router.close()

    def _on_request(self, peer: Peer, frame: bytes, message: WorkerRequest) -> None:
        log.log(
            TRACE, "%s: %s", message.uuid, type(message).__name__, extra=request_extra(message.uuid)
        )
        try:
            if not self._is_allowed(peer.key):
                raise AccessDeniedError(_KEY_REVOKED)
            session = self.state.sessions.renew(peer, message.client_id)
        except StokerError as error:
            return self._router.send(peer, Encoding.of(frame).encode(throw(message.uuid, error)))
        request = PendingRequest(self._router, peer, frame, message, session.unanswered)
        self._dispatcher.dispatch(session, request)

    def _report_suspension(self) -> None:
        if (suspensions := self.state.suspensions).active:
            suspensions.notify([each for s in self.state.sessions for each in s.unanswered])

    def _is_allowed(self, key: str | None) -> bool:
        return self.state.settings.secret_key is None or key in self._router.binding.allowed_keys

    def _check_drained(self) -> None:
        if self.state.draining and not any(session.has_work for session in self.state.sessions):
            self._drained.set()


class OperatorModels:
    """Keeps the models that the operator configured loaded and pinned."""

    def __init__(self, server: ServerState) -> None:
        self._server = server
        self._owner = Session()
        """Holds the models in the pool, as a client would."""
        self._lock = anyio.Lock()

    async def load(self) -> None:
        async with self._lock:
            await self._pin(self._server.catalogue, self._owner)
        self._server.models_loaded = True

    async def replace(self, entries: list[CatalogueEntry]) -> None:
        """Switch to other models, but only if all of them load.

        The old models serve meanwhile, and are unloaded early only if their memory is needed.
        """
        pool, current = self._server.pool, self._server.catalogue
        async with self._lock:
            proposed, new_owner = Catalogue(entries, remote=current.remote), Session()
            pool.unpin(self._owner)
            try:
                await self._pin(proposed, new_owner)
            except StokerError:
                pool.unload(new_owner, None)
                with suppress(StokerError):
                    await self._pin(current, self._owner)
                raise
            old_ids = set(current.entries)
            current.replace_with(proposed)
            pool.unload(self._owner, None)
            pool.relabel(old_ids, proposed.specs())
            self._owner = new_owner
        for session in self._server.sessions:
            session.engine_states.clear()

    async def _pin(self, catalogue: Catalogue, owner: Session) -> None:
        context = LoadContext(self._server, owner)
        for spec in catalogue.specs():
            # A model with an engine stays unpinned: the engine's own models may need its memory.
            options = with_defaults(spec.options, ChatOptions(pinned=not spec.engine_spec))
            info = await context.preload(replace(spec, load_options=options), catalogue)
            catalogue.record_loaded(spec, info)
