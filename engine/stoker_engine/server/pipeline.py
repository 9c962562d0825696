"""Takes a generation through its slow stages: compose, fetch, load, prepare, submit."""

import secrets
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.model import GenerativeModel, LoadedModel
from stoker_engine.output.generation import Generation, GenerationSpec
from stoker_engine.plugins.registry import PluginRegistry
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.runtime.jobs import ProgressCallback, run_cancellable
from stoker_engine.runtime.logs import log, request_extra
from stoker_engine.server.admission import Admission
from stoker_engine.server.call import Asker, as_stoker_error
from stoker_engine.server.composer import Composer
from stoker_engine.server.errands import Errands
from stoker_engine.server.session import Session
from stoker_engine.server.stream import Stream
from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.errors import InvalidRequestError, ModelChangedError
from stoker_protocol.messages import SEED_LIMIT, Resume
from stoker_protocol.options import with_defaults
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body, ChatCompletionRequest
from stoker_protocol.results import StreamInfo
from stoker_protocol.settings import WorkerSettings


class Pipeline:
    def __init__(
        self,
        errands: Errands,
        plugins: PluginRegistry,
        admission: Admission,
        decode_loop: DecodeLoop,
        settings: WorkerSettings,
        tasks: TaskGroup,
    ) -> None:
        self._errands = errands
        self._plugins = plugins
        self._decode_loop = decode_loop
        self._tasks = tasks
        self._admission = admission
        self._speculate = settings.speculation

    def generate(
        self,
        session: Session,
        call: Asker,
        body: Body,
        spec: ModelSpec,
        resume: Resume,
        *,
        streamed: bool = False,
        processors: Callable[[], list[LogitProcessor]] | None = None,
    ) -> Stream:
        body = with_defaults(body, spec.options)
        leave_queue = self._admission.admit(session, body, call.size)
        seeds = (resume.seed, body.seed, secrets.randbelow(SEED_LIMIT))
        created = int(time.time()) if resume.created is None else resume.created
        order = GenerationSpec(
            body=body,
            client=session,
            cache_scope=session.cache_scope,
            speculate=self._speculate,
            seed=next(seed for seed in seeds if seed is not None) % SEED_LIMIT,
            created=created,
            received=call.received,
            replay=resume.choices,
            writer=ChunkWriter(call.uuid, body, spec.name, created),
            processors=processors
            or partial(self._plugins.logit_processors, *spec.aliases, spec.source),
        )
        stream = Stream(order, spec.name, resume.after, self._decode_loop, streamed=streamed)
        session.streams[call.uuid] = stream
        session.open_streams[stream] = spec

        def on_end() -> None:
            leave_queue()
            del session.open_streams[stream]
            if not streamed:
                session.streams.pop(call.uuid, None)
            seconds = time.monotonic() - call.received
            log.info("%s: ended after %.2f s", call.uuid, seconds, extra=request_extra(call.uuid))

        stream.on_end = on_end
        stream.open(call)
        self._tasks.start_soon(self._run, session, stream, order, spec, resume)
        return stream

    async def compose(
        self,
        session: Session,
        spec: ModelSpec,
        body: Body,
        crashes: int,
        report: ProgressCallback,
    ) -> Body:
        """The request as its model gets it, after any engine."""
        if spec.engine_spec is None:
            return body
        if not isinstance(body, ChatCompletionRequest):
            raise InvalidRequestError(
                f"{spec.name} has an engine, so it takes only chats", param="model"
            )
        composer = Composer(self.generate, self._errands, session, spec, crashes, report)
        return await composer.rewrite(self._plugins.engine(spec.engine_spec.engine), body)

    async def _run(
        self,
        session: Session,
        stream: Stream,
        order: GenerationSpec,
        spec: ModelSpec,
        resume: Resume,
    ) -> None:
        try:
            with stream.scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                body = await self.compose(
                    session, spec, order.body, resume.crashes, stream.on_progress
                )
                order = replace(order, body=body)
                async with AsyncExitStack() as held:
                    await self._start(session, stream, order, spec, resume, held)
                    await anyio.sleep_forever()
        except Exception as cause:
            stream.on_error(as_stoker_error(cause))

    async def _start(
        self,
        session: Session,
        stream: Stream,
        order: GenerationSpec,
        spec: ModelSpec,
        resume: Resume,
        held: AsyncExitStack,
    ) -> None:
        pool = self._errands.pool
        files = await pool.fetch(spec, stream.on_progress, refresh=False)
        if resume.digest and not files.has_digest(resume.digest):
            raise ModelChangedError(f"{spec.name} has changed since this generation began")
        turn = self._errands.quarantine.admit(stream, resume.crashes, stream.on_progress)
        async with turn as (alone, report, under_way):
            preempt = partial(session.drop_if_neglected, stream)
            use = pool.use(spec, files, session, report, preempt=preempt)
            model = _generating(await held.enter_async_context(use), spec)
            size = model.context_size_for(spec.options)
            size = min(size, resume.context_size or size)
            prepared = await anyio.to_thread.run_sync(
                lambda: self._decode_loop.prepare(Generation(order, model, size)),
                limiter=session.preparing,
            )
            generation = prepared.generation
            under_way()
            if any(tile.raw for tile in generation.tiles.values()):
                await run_cancellable(partial(self._encode_images, generation), report)
            if stream.ended:
                return
            accepted = StreamInfo(
                order.seed, order.created, files.digest, size, generation.prompt_tokens, spec.name
            )
            stream.start(prepared, accepted, cautiously=alone)
            if alone:
                await stream.advanced()

    def _encode_images(self, generation: Generation, report: ProgressCallback) -> None:
        alive = partial(report, "prefill", 0, generation.prompt_tokens)
        tiles, loop = generation.tiles.values(), self._decode_loop
        encoded = generation.model.image_encoder.encode(tiles, loop.compute_lock, alive)
        loop.counters.tiles_encoded += encoded


def _generating(model: LoadedModel, spec: ModelSpec) -> GenerativeModel:
    if isinstance(model, GenerativeModel):
        return model
    message = f"{spec.name} is an embedding model, which cannot generate text"
    raise InvalidRequestError(message, param="model")
