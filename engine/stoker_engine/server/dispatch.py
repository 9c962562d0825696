"""Does what each request about a model asks."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import assert_never

import msgspec
from anyio.abc import TaskGroup

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.plugins.registry import Plugins
from stoker_engine.pool.entry import Wanted
from stoker_engine.pool.pool import ModelPool
from stoker_engine.server.admission import Admission
from stoker_engine.server.call import Call
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.dialogue import Dialogue
from stoker_engine.server.errands import Errands
from stoker_engine.server.inventory import Inventory
from stoker_engine.server.operator import Operator
from stoker_engine.server.pipeline import Pipeline
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.session import Session, Task
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.errors import PluginError
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest, without_noise
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import WorkerSettings

Work = (
    m.ChatStreamInit
    | m.CompletionStreamInit
    | m.ChatNonStreaming
    | m.CompletionNonStreaming
    | m.Generate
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
        self._plugins = plugins = Plugins(settings.plugins)
        self._admission = admission = Admission(settings.limits)
        self._errands = Errands(pool, catalogue, quarantine, decode_loop.baton)
        self._pipeline = Pipeline(self._errands, plugins, admission, decode_loop, settings, tasks)
        self._dialogue = Dialogue(self._pipeline, plugins)
        self._inventory = Inventory(pool, catalogue)
        self.operator = Operator(catalogue, pool, self._load)

    def start(self, session: Session, call: Call, request: Work) -> None:
        resolve, errands = partial(self._catalogue.resolve, session), self._errands
        run = partial(self._run, session, call)
        match request:
            case m.ChatStreamInit(content=params) | m.CompletionStreamInit(content=params):
                self._generate(session, call, params, streamed=True)
                session.latest_stream = call.uuid
            case m.ChatNonStreaming(content=params) | m.CompletionNonStreaming(content=params):
                self._generate(session, call, params, streamed=False)
            case m.Generate(content=turn):
                self._dialogue.generate(session, call, turn, resolve(turn.model_id, turn.chat_opts))
            case m.ForwardTokensAndSample(content=raw):
                self._dialogue.forward(session, call, raw, resolve(raw.model_id, raw.chat_opts))
            case m.Reload(content=load):
                models = [resolve(name, options) for name, options in load.models]
                run(partial(self._reload, session, call, load, models), loading=models)
            case m.Embed(content=m.EmbeddingParams(request=texts) as given):
                wanted = resolve(given.model_id or texts.model, given.chat_opts, embeds=True)
                report = call.reporter(wanted.name)
                run(partial(errands.embed, session, wanted, texts, given.crashes, report))
            case m.Tokenize(content=text):
                wanted = resolve(text.model_id, text.chat_opts)
                run(partial(self._tokenize, session, call, text, wanted))
            case m.Detokenize(content=ids):
                wanted = resolve(ids.model_id, ids.chat_opts)
                report = call.reporter(wanted.name)
                run(partial(errands.detokenize, session, wanted, ids.tokens, ids.crashes, report))
            case m.CustomRequest(content=custom):
                run(partial(self._handle, custom))
            case m.ListModels():
                run(self._inventory.list)
            case m.DescribeModel(content=named):
                run(partial(self._inventory.describe, resolve(named.model_id, None)))
            case m.PullModel(content=named) | m.DeleteModel(content=named):
                pulls = isinstance(request, m.PullModel)
                change = self._inventory.pull if pulls else self._inventory.delete
                run(partial(change, resolve(named.model_id, None), call.reporter(named.model_id)))
            case _:
                assert_never(request)

    def _run(
        self,
        session: Session,
        call: Call,
        work: Callable[[], Awaitable[object]],
        loading: list[Wanted] | None = None,
    ) -> None:
        leave_queue = self._admission.admit_bytes(call.size)
        task = Task(call, {each.source for each in loading or ()})
        session.tasks.append(task)

        async def run() -> None:
            await task.run(work)
            session.tasks.remove(task)
            leave_queue()

        self._tasks.start_soon(run)

    def _generate(
        self,
        session: Session,
        call: Call,
        params: m.ChatParams | m.CompletionParams,
        *,
        streamed: bool,
    ) -> None:
        if stream := session.streams.get(call.uuid):
            return stream.open(call)
        body, resume = params.request, params.resume or m.Resume()
        wanted = self._catalogue.resolve(session, params.model_id or body.model, params.chat_opts)
        stream = self._pipeline.generate(session, call, body, wanted, resume, streamed=streamed)
        stream.observers.append(session.recap.follow(wanted.name))

    async def _reload(
        self, session: Session, call: Call, params: m.ReloadParams, models: list[Wanted]
    ) -> ModelInfo | list[ModelInfo]:
        load = partial(self._load, self._catalogue, session, crashes=params.crashes, call=call)
        loaded = [await load(each) for each in models]
        for (name, options), info in zip(params.models, loaded, strict=True):
            session.expect(name, options, embeds=info.model_type == "embedding")
        return loaded if isinstance(params.model_id, list) else loaded[0]

    async def _load(
        self,
        catalogue: Catalogue,
        session: Session,
        wanted: Wanted,
        crashes: int = 0,
        call: Call | None = None,
    ) -> ModelInfo:
        self._admission.check(wanted.options)
        report = call.reporter(wanted.name) if call else lambda *_: None
        if composed := wanted.composition:
            self._plugins.engine(composed.engine)
            if isinstance(name := composed.settings.get("image_to_text_model"), str):
                captioner = catalogue.for_engine(session, composed, name)
                await self._errands.pool.fetch(captioner, report, look_again=True)
        return await self._errands.load(session, wanted, crashes, report)

    async def _tokenize(
        self, session: Session, call: Call, params: m.TokenizeParams, wanted: Wanted
    ) -> list[int]:
        body: Body = CompletionRequest(prompt=params.text or "")
        how = (params.crashes, call.reporter(wanted.name))
        if params.text is None:
            chat = without_noise({"messages": params.messages, "tools": params.tools})
            body = params.request or validate(chat, ChatCompletionRequest)
            body = await self._pipeline.compose(session, wanted, body, *how)
        return await self._errands.tokenize(session, wanted, body, *how)

    async def _handle(self, custom: m.CustomParams) -> object:
        result = await self._plugins.handle(custom.request_name, custom.request_message)
        try:
            msgspec.msgpack.encode(result), msgspec.json.encode(result)
        except (TypeError, ValueError, OverflowError, RecursionError) as cause:
            message = f"The handler {custom.request_name} returned what cannot be sent: {cause}"
            raise PluginError(message) from None
        return result
