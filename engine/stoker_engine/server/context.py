"""What a handler is given: the request, its client's session, and the server's shared state."""

import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Generic, NamedTuple, TypeVar

import anyio

from stoker_engine.backend import devices
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.model import LoadedModel
from stoker_engine.plugins.registry import PluginRegistry
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.prompt.template_check import check_template
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.server.admission import AdmissionControl
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.exit_log import ExitLog
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.request import PendingRequest
from stoker_engine.server.router import ClientKey
from stoker_engine.server.session import Session, SessionTable
from stoker_engine.server.stream import ChunkBuffer, StreamBuffer
from stoker_engine.server.suspension import Suspensions
from stoker_engine.store.files import ModelFiles
from stoker_protocol.client_state import DefaultModel
from stoker_protocol.errors import AbortedError, InvalidRequestError
from stoker_protocol.model_names import RepoName
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import WorkerSettings

if TYPE_CHECKING:
    from stoker_engine.server.durable.answers import DurableAnswers

Params = TypeVar("Params")

REPLY_LATER: Final = object()
"""What a handler returns when it has passed its request to a stream, which will reply to it."""

_REMEMBERED_CANCELLATIONS = 1024


class ServerState:
    """Everything that all clients' requests share."""

    answers: "DurableAnswers"
    """The server sets this, as it needs the rest of the state."""

    def __init__(
        self,
        settings: WorkerSettings,
        decode_loop: DecodeLoop,
        open_pool: Callable[[], ModelPool],
        *,
        remote: bool,
    ) -> None:
        """`remote` says that clients may be other people than the worker's own user."""
        self.settings, self.decode_loop, self.remote = settings, decode_loop, remote
        self.worker_id = uuid.uuid4().hex
        self.exit_log = ExitLog(settings.exit_log, self.worker_id)
        self.suspensions = Suspensions(settings.suspension_file)
        self.operator_keys = frozenset(settings.operators)
        self.pool = open_pool()
        self.catalogue = Catalogue(settings.models, remote=remote)
        self.plugins = PluginRegistry(settings.plugins, self.pool.aliases_of)
        self.sessions = SessionTable(settings, self.pool, self.worker_id, remote=remote)
        self.admission = AdmissionControl(settings.limits)
        self.quarantine = Quarantine(decode_loop, follows_a_crash=self.exit_log.follows_a_crash)
        self.cancelled: deque[tuple[ClientKey, str]] = deque(maxlen=_REMEMBERED_CANCELLATIONS)
        """The latest requests that `cancelRequest` has stopped, each by client and uuid."""
        self.device = devices.describe(devices.find_gpus())
        self.gpu_backends = devices.gpu_backends()
        self.models_loaded = not settings.models
        """Whether the operator's models have been loaded."""
        self.standby_pid: int | None = None
        self.stalled = False
        self.draining = False


class ModelLease(NamedTuple):
    """A loaded model, which stays loaded while a request holds this."""

    model: LoadedModel
    end_quarantine: Callable[[], object]
    """Lets the next crash suspect run before this request has finished."""


class LoadContext:
    """Loads models on behalf of one client, and reports the progress."""

    def __init__(
        self,
        server: ServerState,
        session: Session,
        crashes: int = 0,
        report: ProgressCallback = lambda *_: None,
    ) -> None:
        self.server, self.session, self.report = server, session, report
        self.crashes = crashes
        """How many workers the client says have crashed while running this request."""
        self.loading: set[str] = set()
        """The names of the models that `preload` is loading, by which `unload` can stop it."""

    async def fetch(self, spec: ModelSpec, *, refresh: bool = False) -> ModelFiles:
        """Find, download or import a model's files. `refresh` checks a loaded model's too."""
        return await self.server.pool.fetch(spec, self.report, refresh=refresh)

    @asynccontextmanager
    async def use_model(
        self,
        spec: ModelSpec,
        files: ModelFiles | None = None,
        *,
        stream: StreamBuffer | None = None,
        reloading: bool = False,
    ) -> AsyncIterator[ModelLease]:
        """Hold a model, after fetching and loading it if necessary."""
        server, session = self.server, self.session
        files = files or await self.fetch(spec)
        await server.suspensions.wait_until_resumed()
        release = partial(session.close_if_unread, stream) if stream else lambda: None
        async with (
            server.quarantine.admit(stream or object(), self.crashes, self.report) as ticket,
            server.pool.use(
                spec, files, session, ticket.report, reloading=reloading, preempt=release
            ) as model,
        ):
            ticket.on_loaded()
            yield ModelLease(model, ticket.release)

    async def preload(self, spec: ModelSpec, catalogue: Catalogue) -> ModelInfo:
        """Load a model for later requests, and refuse now any options that those would refuse."""
        self.server.admission.check_sampling(spec.options)
        if template := spec.options.chat_template:
            threads = self.session.prepare_threads
            await anyio.to_thread.run_sync(check_template, template, limiter=threads)
        if engine := spec.engine_spec:
            self.server.plugins.engine(engine.engine)
            if isinstance(name := engine.settings.get("image_to_text_model"), str):
                await self.fetch(catalogue.for_engine(self.session, engine, name), refresh=True)
        files = await self.fetch(spec, refresh=True)
        self.loading |= files.aliases
        async with self.use_model(spec, files, reloading=True) as (model, _):
            if bias := spec.options.logit_bias:
                check = partial(model.vocabulary.check_ids, bias, "logit_bias")
                await anyio.to_thread.run_sync(check, limiter=self.session.prepare_threads)
            info = model.describe(spec.name, spec.options)
            info.capabilities = await anyio.to_thread.run_sync(
                model.capabilities, spec.options, limiter=self.session.prepare_threads
            )
        info.stored_id = None if spec.remote else files.id
        info.lora_adapters = [] if spec.remote else [*spec.adapters]
        info.draft_model = None if spec.remote else model.options.draft_model
        info.aliases = sorted(n for n in files.aliases if not spec.remote or RepoName.parse(n))
        return info


class RequestContext(LoadContext, Generic[Params]):
    """One request, from its arrival until its work has finished. Every handler takes one."""

    model: ModelSpec
    """The model that the request names or defaults to. Only a request that takes one has this."""

    def __init__(self, server: ServerState, session: Session, request: PendingRequest) -> None:
        super().__init__(server, session)
        self.request = request
        content: Any = getattr(request.message, "content", None)
        self.params: Params = content
        self.conversation = session.conversation
        """The client's conversation when the request arrived, which a later reset replaces."""
        self.default_model: DefaultModel | None = None
        """What a request that names no model gets, from the reloads that were sent before it."""
        self.deferred_start: Callable[[], object] | None = None
        """Starts a request that names no model, and is waiting for an earlier `reload`."""
        self.stream: ChunkBuffer | None = None
        self.cancel_scope: anyio.CancelScope | None = None

    @property
    def finished(self) -> bool:
        return self.stream.ended if self.stream else self.request.answered

    @property
    def awaits_reload(self) -> bool:
        return self.default_model is not None and self.default_model.pending

    def reply_from(self, stream: ChunkBuffer, stream_id: str | None = None) -> None:
        """Make this request the owner of a stream, which will answer it."""
        streams, stream_id = self.session.streams, stream_id or self.request.uuid
        self.stream = streams[stream_id] = stream
        if not stream.streamed:
            stream.on_end.append(lambda: streams.pop(stream_id, None))
        stream.attach(self.request)

    def check_stream_id(self, stream_id: str) -> None:
        if stream_id in self.session.streams:
            raise InvalidRequestError("Another open request has this uuid", param="uuid")

    def record_last_answer(self) -> None:
        """Make this request's generation the one that `getMessage` and `runtimeStatsText` show."""
        if self.stream and self.conversation is self.session.conversation:
            self.stream.chunk_observers.append(self.session.last_answers.track(self.model.name))

    def interrupt(self) -> None:
        if self.stream:
            return self.stream.interrupt()
        self.request.fail(AbortedError("The request was interrupted"))
        if self.cancel_scope:
            self.cancel_scope.cancel()
