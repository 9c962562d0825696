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
from stoker_engine.jobs import attended
from stoker_engine.logs import about, log
from stoker_engine.model import Loaded, Model
from stoker_engine.output.generation import Generation, Order
from stoker_engine.plugins.registry import Plugins
from stoker_engine.pool.entry import Wanted
from stoker_engine.server.admission import Admission
from stoker_engine.server.call import Asker, as_stoker_error
from stoker_engine.server.composer import Composer
from stoker_engine.server.errands import Errands
from stoker_engine.server.session import Session
from stoker_engine.server.stream import Stream
from stoker_engine.store.report import Report
from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.errors import InvalidRequestError, ModelChangedError
from stoker_protocol.messages import SEED_LIMIT, Resume
from stoker_protocol.options import with_defaults
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body, ChatCompletionRequest
from stoker_protocol.results import Accepted
from stoker_protocol.settings import WorkerSettings


class Pipeline:
    def __init__(
        self,
        errands: Errands,
        plugins: Plugins,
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
        wanted: Wanted,
        resume: Resume,
        *,
        streamed: bool = False,
        processors: Callable[[], list[LogitProcessor]] | None = None,
    ) -> Stream:
        body = with_defaults(body, wanted.options)
        leave_queue = self._admission.admit(session, body, call.size)
        seeds = (resume.seed, body.seed, secrets.randbelow(SEED_LIMIT))
        created = int(time.time()) if resume.created is None else resume.created
        order = Order(
            body=body,
            client=session,
            cache_scope=session.cache_scope,
            speculate=self._speculate,
            seed=next(seed for seed in seeds if seed is not None) % SEED_LIMIT,
            created=created,
            received=call.received,
            replay=resume.choices,
            writer=ChunkWriter(call.uuid, body, wanted.name, created),
            processors=processors
            or partial(self._plugins.processors, *wanted.aliases, wanted.source),
        )
        stream = Stream(order, wanted.name, resume.after, self._decode_loop, streamed=streamed)
        session.streams[call.uuid] = stream
        session.open_streams[stream] = wanted

        def on_end() -> None:
            leave_queue()
            del session.open_streams[stream]
            if not streamed:
                session.streams.pop(call.uuid, None)
            seconds = time.monotonic() - call.received
            log.info("%s: ended after %.2f s", call.uuid, seconds, extra=about(call.uuid))

        stream.on_end = on_end
        stream.open(call)
        self._tasks.start_soon(self._run, session, stream, order, wanted, resume)
        return stream

    async def compose(
        self, session: Session, wanted: Wanted, body: Body, crashes: int, report: Report
    ) -> Body:
        """The request as its model gets it, after any engine."""
        if wanted.composition is None:
            return body
        if not isinstance(body, ChatCompletionRequest):
            raise InvalidRequestError(
                f"{wanted.name} has an engine, so it takes only chats", param="model"
            )
        composer = Composer(self.generate, self._errands, session, wanted, crashes, report)
        return await composer.rewrite(self._plugins.engine(wanted.composition.engine), body)

    async def _run(
        self, session: Session, stream: Stream, order: Order, wanted: Wanted, resume: Resume
    ) -> None:
        try:
            with stream.scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                body = await self.compose(
                    session, wanted, order.body, resume.crashes, stream.on_progress
                )
                order = replace(order, body=body)
                async with AsyncExitStack() as held:
                    await self._start(session, stream, order, wanted, resume, held)
                    await anyio.sleep_forever()
        except Exception as cause:
            stream.on_error(as_stoker_error(cause))

    async def _start(
        self,
        session: Session,
        stream: Stream,
        order: Order,
        wanted: Wanted,
        resume: Resume,
        held: AsyncExitStack,
    ) -> None:
        pool = self._errands.pool
        files = await pool.fetch(wanted, stream.on_progress, look_again=False)
        if resume.digest and not files.has_digest(resume.digest):
            raise ModelChangedError(f"{wanted.name} has changed since this generation began")
        turn = self._errands.quarantine.admit(stream, resume.crashes, stream.on_progress)
        async with turn as (alone, report, under_way):
            let_go = partial(session.drop_if_neglected, stream)
            use = pool.use(wanted, files, session, report, let_go=let_go)
            model = _generating(await held.enter_async_context(use), wanted)
            size = model.size_for(wanted.options)
            size = min(size, resume.context_size or size)
            prepared = await anyio.to_thread.run_sync(
                lambda: self._decode_loop.prepare(Generation(order, model, size)),
                limiter=session.preparing,
            )
            generation = prepared.generation
            under_way()
            if any(tile.raw for tile in generation.tiles.values()):
                await attended(partial(self._encode_images, generation), report)
            if stream.ended:
                return
            accepted = Accepted(
                order.seed, order.created, files.digest, size, generation.prompt_tokens, wanted.name
            )
            stream.start(prepared, accepted, cautiously=alone)
            if alone:
                await stream.advanced()

    def _encode_images(self, generation: Generation, report: Report) -> None:
        alive = partial(report, "prefill", 0, generation.prompt_tokens)
        tiles, loop = generation.tiles.values(), self._decode_loop
        encoded = generation.model.eyes.encode(tiles, loop.baton, alive)
        loop.counters.tiles_encoded += encoded


def _generating(model: Loaded, wanted: Wanted) -> Model:
    if isinstance(model, Model):
        return model
    message = f"{wanted.name} is an embedding model, which cannot generate text"
    raise InvalidRequestError(message, param="model")
