"""Takes a load or a generation through its slow stages: fetch, load, prepare, submit."""

import secrets
import time
from contextlib import AsyncExitStack
from functools import partial

import anyio
from anyio.abc import TaskGroup

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.logs import log
from stoker_engine.output.generation import Generation, Order
from stoker_engine.pool import ModelPool, Wanted
from stoker_engine.server.admission import Admission
from stoker_engine.server.call import Call, as_stoker_error, progress_of
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.session import Load, Session
from stoker_engine.server.stream import Stream
from stoker_engine.store.report import Report
from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.errors import ModelChangedError
from stoker_protocol.messages import SEED_LIMIT, ChatParams, CompletionParams, Resume
from stoker_protocol.options import with_defaults
from stoker_protocol.results import Accepted, ModelInfo, Stage
from stoker_protocol.settings import WorkerSettings


class Pipeline:
    def __init__(
        self, pool: ModelPool, decode_loop: DecodeLoop, settings: WorkerSettings, tasks: TaskGroup
    ) -> None:
        self._pool = pool
        self._decode_loop = decode_loop
        self._tasks = tasks
        self._admission = Admission(settings.limits)
        self._speculate = settings.speculation
        self._quarantine = Quarantine(decode_loop)

    def reload(self, session: Session, call: Call, wanted: Wanted, crashes: int) -> None:
        session.loads.append(load := Load(call, wanted, anyio.CancelScope()))
        self._tasks.start_soon(self._reload, session, load, crashes)

    async def _reload(self, session: Session, load: Load, crashes: int) -> None:
        call, wanted, scope = load

        def report(stage: Stage, completed: int, total: int) -> None:
            call.report(progress_of(wanted.name, call.received, stage, completed, total))

        try:
            with scope:
                info = await self.load(wanted, session, report, crashes)
                session.expected = wanted
                call.reply(info)
        except Exception as cause:
            call.fail(as_stoker_error(cause))
        finally:
            session.loads.remove(load)

    async def load(self, wanted: Wanted, owner: object, report: Report, crashes: int) -> ModelInfo:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._admission.check(wanted.options)
        files = await self._pool.fetch(wanted, report, look_again=True)
        async with (
            self._quarantine.admit(owner, crashes, report),
            self._pool.use(wanted, files, owner, report, announce=True) as model,
        ):
            model.prompter.check_tokens(wanted.options.logit_bias or (), "logit_bias")
            return model.describe(wanted.name, wanted.options)

    def generate(
        self,
        session: Session,
        call: Call,
        params: ChatParams | CompletionParams,
        wanted: Wanted,
        *,
        streamed: bool,
    ) -> Stream:
        body = with_defaults(params.request, wanted.options)
        resume = params.resume or Resume()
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
        )
        stream = Stream(order, wanted.name, resume.after, self._decode_loop, streamed=streamed)
        session.streams[call.uuid] = stream
        session.open_streams[stream] = wanted

        def on_end() -> None:
            leave_queue()
            del session.open_streams[stream]
            if not streamed:
                session.streams.pop(call.uuid, None)
            log.info("%s: ended after %.2f s", call.uuid, time.monotonic() - call.received)

        stream.on_end = on_end
        self._tasks.start_soon(self._run, session, stream, order, wanted, resume)
        return stream

    async def _run(
        self, session: Session, stream: Stream, order: Order, wanted: Wanted, resume: Resume
    ) -> None:
        try:
            with stream.scope:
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
        report = stream.on_progress
        await anyio.lowlevel.checkpoint_if_cancelled()
        files = await self._pool.fetch(wanted, report, look_again=False)
        if resume.digest and resume.digest != files.digest:
            raise ModelChangedError(f"{wanted.name} has changed since this generation began")
        async with self._quarantine.admit(stream, resume.crashes, report) as alone:
            use = self._pool.use(wanted, files, session, report, announce=False)
            model = await held.enter_async_context(use)
            size = model.describe(wanted.name, wanted.options).context_size
            size = min(size, resume.context_size or size)
            generation = await anyio.to_thread.run_sync(
                partial(Generation, order, model, size), limiter=session.preparing
            )
            if stream.ended:
                return
            accepted = Accepted(
                order.seed, order.created, files.digest, size, generation.prompt_tokens, wanted.name
            )
            stream.start(generation, accepted, cautiously=alone)
            if alone:
                await stream.advanced()
