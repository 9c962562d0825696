"""Decodes each frame, finds its client, and does what it asks."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
from anyio.abc import TaskGroup

from stoker_engine.backend import devices
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.host import available_memory
from stoker_engine.runtime.logs import TRACE, log, request_extra
from stoker_engine.server.admission import SharedLimit
from stoker_engine.server.call import Call, as_stoker_error
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.dispatch import Dispatcher
from stoker_engine.server.exit_log import ExitLog
from stoker_engine.server.intake import ClientKey, Intake, client_key
from stoker_engine.server.oversight import Oversight
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.router import Peer, Router
from stoker_engine.server.session import Session
from stoker_engine.store.store import Store
from stoker_protocol import messages as m
from stoker_protocol.codec import Encoding, throw
from stoker_protocol.errors import (
    AccessDeniedError,
    OverloadedError,
    WorkerUnavailableError,
)
from stoker_protocol.model_names import ModelAliases
from stoker_protocol.options import LOG_LEVELS, CatalogueEntry
from stoker_protocol.results import PROTOCOL_VERSION, HeartbeatInfo, Status
from stoker_protocol.settings import WorkerSettings

_WAITING_PER_STREAM = 8  # A client may have this many unanswered requests for each allowed stream.
_STOPPING = WorkerUnavailableError("The worker is shutting down")
_REVOKED = AccessDeniedError("This client's key is no longer allowed")


class Server:
    def __init__(self, settings: WorkerSettings, decode_loop: DecodeLoop, tasks: TaskGroup) -> None:
        self._settings = settings
        self._limits = limits = settings.limits
        self._decode_loop = decode_loop
        self._router = Router(settings)
        intake = Intake(self._router, limits, tasks, self._handle)
        self._catalogue = Catalogue(settings.models, remote=self._router.binding.remote)
        store = Store(Path(settings.home), offline=settings.offline)
        self._pool = ModelPool(store, decode_loop, settings)
        worker_id = uuid.uuid4().hex
        self.exit_log = ExitLog(settings.exit_log, worker_id)
        self._quarantine = Quarantine(decode_loop, follows_a_crash=self.exit_log.follows_a_crash)
        self._dispatcher = Dispatcher(
            settings, self._pool, self._catalogue, decode_loop, self._quarantine, tasks
        )
        self._sessions: dict[ClientKey, Session] = {}
        # One connection can carry many clients, so connections share this limit.
        self._clients = SharedLimit(limits, "max_clients", "clients")
        self._leave: dict[ClientKey, Callable[[], None]] = {}
        self._oversight = Oversight(self._sessions, self._pool, self._catalogue, tasks)
        self._gpu_backends = devices.gpu_backends()
        self._device = devices.describe(devices.find_gpus())
        self._pulse = HeartbeatInfo(
            PROTOCOL_VERSION, worker_id, limits.lease_seconds, limits.max_frame_bytes
        )
        self.ready = not settings.models
        self.stalled = False
        tasks.start_soon(self._router.run, intake.receive)
        log.info("Worker %d listens at %s", os.getpid(), self._router.binding.endpoint)

    async def load_catalogue(self) -> None:
        await self._dispatcher.operator.start()
        self.ready = True

    def allow(self, keys: list[str]) -> None:
        """Open answers carry on, unless their key has gone."""
        allowed = self._router.binding.allowed
        allowed.intersection_update(keys)
        allowed.update(keys)
        for key, session in list(self._sessions.items()):
            if not self._allows(key[0]):
                session.refuse(_REVOKED)
                self._end_session(key)

    async def offer(self, models: list[CatalogueEntry]) -> None:
        await self._dispatcher.operator.offer(models)
        for session in self._sessions.values():
            session.engine_states.clear()

    @property
    def has_clients(self) -> bool:
        return bool(self._sessions)

    @property
    def has_work(self) -> bool:
        return any(session.has_work for session in self._sessions.values())

    def start_draining(self) -> bool:
        """Take no new work. False if that was so already."""
        was_serving, self._pulse.draining = not self._pulse.draining, True
        return was_serving

    def age(self, seconds: float) -> None:
        self._router.binding.mend()
        self._pool.evict_expired()
        self._quarantine.expire()
        for key, session in list(self._sessions.items()):
            session.age(seconds, self._limits.lease_seconds)
            if session.silent_seconds > self._limits.lease_seconds:
                log.info("A client's lease has ended")
                self._end_session(key)

    def close(self) -> None:
        """Telling the clients lets them resume elsewhere without counting a crash."""
        for session in self._sessions.values():
            session.refuse(_STOPPING)
        self._router.close()

    def _handle(self, peer: Peer, frame: bytes, request: m.WorkerRequest) -> None:
        log.log(
            TRACE, "%s: %s", request.uuid, type(request).__name__, extra=request_extra(request.uuid)
        )
        key = client_key(peer, request.client_id)
        if not self._allows(peer.key):
            return self._router.send(peer, Encoding.of(frame).encode(throw(request.uuid, _REVOKED)))
        if key not in self._sessions:
            try:
                self._leave[key] = self._clients.take(peer, 1)
            except OverloadedError as full:
                return self._router.send(peer, Encoding.of(frame).encode(throw(request.uuid, full)))
            # A client's own id lasts from worker to worker. A connection's may be given again.
            scope = repr(key if request.client_id else (self._pulse.worker_id, key))
            self._sessions[key] = Session(
                "" if self._settings.cache.shared else scope,
                model_aliases=ModelAliases(follow_paths=not self._catalogue.remote),
            )
        session = self._sessions[key]
        session.peer, session.silent_seconds = peer, 0.0
        call = Call(self._router, peer, frame, request.uuid, session.calls)
        try:
            self._dispatch(key, session, call, request)
        except Exception as cause:
            call.fail(as_stoker_error(cause))

    def _dispatch(
        self, key: ClientKey, session: Session, call: Call, request: m.WorkerRequest
    ) -> None:
        match request:
            case m.NextChunk(content=pull):
                self._check_waiting(session)
                session.stream(pull.stream_id).pull(call, pull.after, pull.gather_seconds)
            case m.ChatStreamNextChunk(content=which) | m.CompletionStreamNextChunk(content=which):
                self._check_waiting(session)
                session.stream(which.stream_id if which else None).pull(call, None)
            case m.Unload(content=model):
                name = model.model_id if model else None
                source = self._catalogue.resolve(session, name, None).source if name else None
                session.stop_loading(source)
                self._pool.unload(session, source)
                call.reply(None)
            case m.InterruptGenerate(content=which):
                session.interrupt(which.stream_id if which else None)
                call.reply(None)
            case m.CloseStream(content=closing):
                session.close_stream(closing.stream_id)
                call.reply(None)
            case m.CloseClient():
                self._end_session(key)
                call.reply(None)
            case m.KeepAlive(content=asked):
                stopped = bool(asked and asked.last_worker_id in self.exit_log.stopped_workers)
                pulse = msgspec.structs.replace(self._pulse, last_worker_stopped=stopped)
                call.finish(m.Heartbeat(call.uuid, pulse))
            case m.SetLogLevel(content=level):
                session.log_level = level
                self._apply_log_level()
                call.reply(None)
            case m.SetAppConfig(content=config):
                session.catalogue = {entry.model_id: entry for entry in config.model_list}
                session.engine_states.clear()  # A name in it may now mean another model.
                call.reply(None)
            case m.GetStatus():
                call.reply(self._status())
            case m.GetMessage(content=model):
                call.reply(session.last_answers.message(model.model_id if model else None))
            case m.RuntimeStatsText(content=model):
                call.reply(session.last_answers.stats(model.model_id if model else None))
            case m.ResetChat(content=reset):
                if not session.exchanges.join(call, request):
                    session.reset(keep_stats=bool(reset and reset.keep_stats))
                    session.exchanges.open(call, request).reply(None)
            case m.GetGpuVendor():
                call.reply(devices.vendor(devices.find_gpus()))
            case m.GetMaxBufferSize():
                sizes = map(devices.largest_buffer, devices.find_gpus())
                call.reply(max(sizes, default=None) or available_memory())
            case m.ListRequests() | m.CancelRequest() | m.EvictModel():
                self._oversight.answer(call, request)
            case _:
                self._check_waiting(session)
                if self._pulse.draining and call.uuid not in session.streams:
                    return call.fail(_STOPPING)
                self._dispatcher.start(session, call, request)
                self._oversight.follow(key, call, request)

    def _allows(self, key: str | None) -> bool:
        return self._settings.secret_key is None or key in self._router.binding.allowed

    def _check_waiting(self, session: Session) -> None:
        most = max(_WAITING_PER_STREAM * self._limits.max_streams_per_client, 1024)
        if len(session.calls) > most:
            raise OverloadedError(f"This client has {most} unanswered requests", limit=most)

    def _end_session(self, key: ClientKey) -> None:
        session = self._sessions.pop(key)
        self._leave.pop(key)()
        session.end()
        self._pool.release_owner(session)
        if session.log_level:
            self._apply_log_level()

    def _apply_log_level(self) -> None:
        """The log is shared, so the client that wants the most gets it."""
        asked = [LOG_LEVELS[each.log_level] for each in self._sessions.values() if each.log_level]
        level = self._settings.log_level
        if not asked or level != "WARN" or self._router.binding.remote:
            asked.append(LOG_LEVELS[level])  # No client silences what an operator asked for.
        log.setLevel(min(asked))

    def _status(self) -> Status:
        return Status(
            pid=os.getpid(),
            worker_id=self._pulse.worker_id,
            device=self._device,
            gpu_backends=self._gpu_backends,
            models=self._pool.describe(),
            memory_budget=self._pool.budget.bytes,
            catalogue=list(self._catalogue.entries),
            ready=self.ready and not self.stalled and not self._pulse.draining,
            clients=len(self._sessions),
            streams=sum(len(session.open_streams) for session in self._sessions.values()),
            queue=self._decode_loop.queue_status(),
            counters=self._decode_loop.counters,
        )
