"""Does what each request about a model asks."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import assert_never

import anyio
import msgspec
from anyio.abc import TaskGroup

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.plugins.registry import PluginRegistry
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.jobs import ThreadQuota
from stoker_engine.server.admission import Admission
from stoker_engine.server.call import Call, as_stoker_error
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.dialogue import Dialogue
from stoker_engine.server.errands import Errands
from stoker_engine.server.inventory import Inventory
from stoker_engine.server.operator import Operator
from stoker_engine.server.pipeline import Pipeline
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.repeats import Exchange
from stoker_engine.server.session import Held, Memory, Session, Task
from stoker_protocol import messages as m
from stoker_protocol.client_state import DefaultModel
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError, PluginError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.requests import (
    Body,
    ChatCompletionRequest,
    CompletionRequest,
    without_ignored_fields,
)
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import WorkerSettings

_Generation = (
    m.ChatStreamInit | m.CompletionStreamInit | m.ChatNonStreaming | m.CompletionNonStreaming
)
_Other = (
    m.Generate
    | m.ForwardTokensAndSample
    | m.Reload
    | m.Embed
    | m.Tokenize
    | m.Detokenize
    | m.CustomRequest
    | m.ListModels
    | m.DescribeModel
    | m.PullModel
    | m.DeleteModel
)
Work = _Generation | _Other


class Dispatcher:
    def __init__(
        self,
        settings: WorkerSettings,
        pool: ModelPool,
        catalogue: Catalogue,
        decode_loop: DecodeLoop,
        quarantine: Quarantine,
        tasks: TaskGroup,
    ) -> None:
        self._tasks, self._catalogue = tasks, catalogue
        self._plugins = plugins = PluginRegistry(settings.plugins, pool.aliases_of)
        self._admission = admission = Admission(settings.limits)
        self._errands = Errands(pool, catalogue, quarantine, decode_loop.compute_lock)
        self._pipeline = Pipeline(self._errands, plugins, admission, decode_loop, settings, tasks)
        self._dialogue = Dialogue(self._pipeline, plugins)
        self._inventory = Inventory(pool, catalogue)
        self.operator = Operator(catalogue, pool, self._load)

    def start(self, session: Session, call: Call, request: Work) -> None:
        """A request that names no model waits for any `reload` that was sent before it."""
        default = session.reloads.model(embeds=isinstance(request, m.Embed))
        begin = partial(self._begin, session, session.memory, call, request, default)
        if call.uuid in session.streams or not (default.pending and _names_no_model(request)):
            return begin()
        leave_queue = self._admission.admit_bytes(call.size)
        session.held.append(Held(call, default, [leave_queue, begin]))

    def _begin(
        self, session: Session, memory: Memory, call: Call, request: Work, default: DefaultModel
    ) -> None:
        asker: Call | Exchange = call
        try:
            if isinstance(request, _Generation):
                self._generate(session, memory, call, request, default)
            elif not session.exchanges.join(call, request):
                asker = session.exchanges.open(call, request)
                self._begin_other(session, memory, asker, request, default)
        except Exception as cause:
            asker.fail(as_stoker_error(cause))

    def _begin_other(
        self,
        session: Session,
        memory: Memory,
        call: Exchange,
        request: _Other,
        default: DefaultModel,
    ) -> None:
        resolve = partial(self._catalogue.resolve, session, default=default)
        run = partial(self._run, session, call)
        errands, threads = self._errands, session.store_threads
        match request:
            case m.Generate() | m.ForwardTokensAndSample() if call.uuid in session.streams:
                raise InvalidRequestError("Another open request has this uuid", param="uuid")
            case m.Generate(content=turn):
                spec = resolve(turn.model_id, turn.chat_opts)
                self._dialogue.generate(session, memory, call, turn, spec)
            case m.ForwardTokensAndSample(content=raw):
                spec = resolve(raw.model_id, raw.chat_opts)
                self._dialogue.forward(session, memory, call, raw, spec)
            case m.Reload(content=load):
                self._start_reload(session, call, load)
            case m.Embed(content=m.EmbeddingParams(request=texts) as given):
                spec = resolve(given.model_id or texts.model, given.chat_opts)
                how = (given.crashes, call.reporter(spec.name), call.encoding)
                run(partial(errands.embed, session, spec, texts, *how))
            case m.Tokenize(content=text):
                spec = resolve(text.model_id, text.chat_opts)
                run(partial(self._tokenize, session, call, text, spec))
            case m.Detokenize(content=ids):
                spec = resolve(ids.model_id, ids.chat_opts)
                report = call.reporter(spec.name)
                run(partial(errands.detokenize, session, spec, ids.tokens, ids.crashes, report))
            case m.CustomRequest(content=custom):
                run(partial(self._handle, custom, session.handler_threads))
            case m.ListModels():
                run(partial(self._inventory.list, threads))
            case m.DescribeModel(content=named):
                run(partial(self._inventory.describe, resolve(named.model_id, None), threads))
            case m.PullModel(content=named) | m.DeleteModel(content=named):
                pulls = isinstance(request, m.PullModel)
                change = self._inventory.pull if pulls else self._inventory.delete
                spec = resolve(named.model_id, None)
                run(partial(change, spec, threads, call.reporter(named.model_id)))
            case _:
                assert_never(request)

    def _run(self, session: Session, call: Exchange, work: Callable[[], Awaitable[object]]) -> Task:
        leave_queue = self._admission.admit_bytes(call.size)
        session.tasks.append(task := Task(call))

        async def run() -> None:
            await task.run(work)
            session.tasks.remove(task)
            leave_queue()

        self._tasks.start_soon(run)
        return task

    def _generate(
        self,
        session: Session,
        memory: Memory,
        call: Call,
        request: _Generation,
        default: DefaultModel,
    ) -> None:
        streamed = isinstance(request, m.ChatStreamInit | m.CompletionStreamInit)
        if stream := session.streams.get(call.uuid):
            stream.open(call)
        else:
            params = request.content
            body, resume = params.request, params.resume or m.Resume()
            name = params.model_id or body.model
            spec = self._catalogue.resolve(session, name, params.chat_opts, default)
            stream = self._pipeline.generate(session, call, body, spec, resume, streamed=streamed)
            if memory is session.memory:
                stream.observers.append(session.last_answers.track(spec.name))
        if streamed:
            session.latest_stream = call.uuid

    def _start_reload(self, session: Session, call: Exchange, params: m.ReloadParams) -> None:
        attempt = session.reloads.begin(params.names)

        def on_end(ended: Exchange) -> None:
            if ended.error:
                session.reloads.fail(attempt, ended.error)
            session.release(lambda held: not held.model.pending)

        async def reload() -> ModelInfo | list[ModelInfo]:
            load = partial(self._load, self._catalogue, session, crashes=params.crashes, task=task)
            loaded = [await load(each) for each in models]
            await anyio.lowlevel.checkpoint_if_cancelled()
            for (name, options), info in zip(params.models, loaded, strict=True):
                if self._catalogue.is_id(session, name):
                    info.aliases = []
                session.expect(options, info)
            session.reloads.succeed(attempt, loaded)
            return loaded if isinstance(params.model_id, list) else loaded[0]

        call.on_end.append(on_end)
        models = [self._catalogue.resolve(session, *each) for each in params.models]
        task = self._run(session, call, reload)
        task.loading = {
            name for each in models for name in (each.source, canonical_name(each.source))
        }

    async def _load(
        self,
        catalogue: Catalogue,
        session: Session,
        spec: ModelSpec,
        crashes: int = 0,
        task: Task | None = None,
    ) -> ModelInfo:
        self._admission.check(spec.options)
        report = task.call.reporter(spec.name) if task else lambda *_: None
        if composed := spec.engine_spec:
            self._plugins.engine(composed.engine)
            if isinstance(name := composed.settings.get("image_to_text_model"), str):
                captioner = catalogue.for_engine(session, composed, name)
                await self._errands.pool.fetch(captioner, report, refresh=True)
        loading = task.loading if task else set()
        return await self._errands.load(session, spec, crashes, report, loading.update)

    async def _tokenize(
        self, session: Session, call: Exchange, params: m.TokenizeParams, spec: ModelSpec
    ) -> list[int]:
        body: Body = CompletionRequest(prompt=params.text or "")
        how = (params.crashes, call.reporter(spec.name))
        if params.text is None:
            chat = without_ignored_fields({"messages": params.messages, "tools": params.tools})
            body = params.request or validate(chat, ChatCompletionRequest)
            body = await self._pipeline.compose(session, spec, body, *how)
        return await self._errands.tokenize(session, spec, body, *how)

    async def _handle(self, custom: m.CustomParams, threads: ThreadQuota) -> object:
        result = await self._plugins.handle(custom.request_name, custom.request_message, threads)
        try:
            msgspec.msgpack.encode(result), msgspec.json.encode(result)
        except (TypeError, ValueError, OverflowError, RecursionError) as cause:
            message = f"The handler {custom.request_name} returned what cannot be sent: {cause}"
            raise PluginError(message) from None
        return result


def _names_no_model(request: Work) -> bool:
    if isinstance(request, _Generation | m.Embed):
        return not (request.content.model_id or request.content.request.model)
    if isinstance(request, m.Generate | m.ForwardTokensAndSample | m.Tokenize | m.Detokenize):
        return not request.content.model_id
    return False
