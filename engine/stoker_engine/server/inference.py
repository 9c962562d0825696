"""Runs a model for a request: a generation and its plugin engine, embeddings or a rerank."""

import secrets
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import msgspec

from stoker_engine.decoding.loop import PreparedGeneration
from stoker_engine.models.embedding import EmbeddingModel
from stoker_engine.models.model import GenerativeModel
from stoker_engine.models.reranker import RerankerModel
from stoker_engine.output.generation import Generation, GenerationSpec
from stoker_engine.plugins.registry import as_plugin_error
from stoker_engine.pool.entry import EngineSpec, ModelSpec
from stoker_engine.runtime.jobs import ProgressCallback, run_cancellable
from stoker_engine.runtime.logs import log, request_extra
from stoker_engine.server.context import LoadContext, RequestContext
from stoker_engine.server.request import as_stoker_error
from stoker_engine.server.stream import StreamBuffer
from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.codec import Encoding, validate
from stoker_protocol.completions import ChatCompletion, Chunk
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import AbortedError, InvalidRequestError, ModelChangedError
from stoker_protocol.messages import CRASHES_TO_RUN_ALONE, SEED_LIMIT, Resume
from stoker_protocol.options import with_defaults
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body, ChatCompletionRequest, without_ignored_fields
from stoker_protocol.rerank import RerankRequest, RerankResponse
from stoker_protocol.results import StreamInfo


class GenerationTask:
    """Takes one generation through its stages: admit, fetch, load, prepare, decode.

    The constructor admits it and creates its stream, so that the client's very next message can
    pull or interrupt it. `run` does the rest.
    """

    def __init__(
        self,
        context: LoadContext,
        model: ModelSpec,
        body: Body,
        *,
        stream_id: str,
        received: float,
        resume: Resume | None = None,
        streamed: bool = False,
        processors: Callable[[], list[LogitProcessor]] | None = None,
    ) -> None:
        server, session = context.server, context.session
        self._stream_id = stream_id
        self._resume = resume = resume or Resume()
        # A resumed answer keeps its values, even if the operator's defaults have changed since.
        body = with_defaults(with_defaults(body, resume.sampling), model.options)
        release = server.admission.reserve_choices(session, body, len(session.open_streams))
        seeds = (resume.seed, body.seed, secrets.randbelow(SEED_LIMIT))
        created = int(time.time()) if resume.created is None else resume.created
        plugins_processors = partial(server.plugins.logit_processors, *model.aliases, model.source)
        self._spec = GenerationSpec(
            body=body,
            client=session,
            cache_scope=session.cache_scope,
            # A replay's first token needs no draft. So if drafting caused the crash, each new
            # worker would give one token, which counts as progress, and then crash too.
            speculate=server.settings.speculation and not context.crashes,
            seed=next(seed for seed in seeds if seed is not None) % SEED_LIMIT,
            created=created,
            received=received,
            replay=resume.choices,
            writer=ChunkWriter(stream_id, body, model.name, created),
            processors=processors or plugins_processors,
            chat_template=model.options.chat_template,
        )
        self.stream = stream = StreamBuffer(
            self._spec, model, server.decode_loop, after=resume.after, streamed=streamed
        )
        # Progress goes through the stream, which knows the request that is waiting at the time.
        self._context = LoadContext(server, session, context.crashes, stream.on_progress)

        def on_end() -> None:
            release()
            session.open_streams.remove(stream)
            seconds = time.monotonic() - received
            log.info("%s: ended after %.2f s", stream_id, seconds, extra=request_extra(stream_id))

        session.open_streams.add(stream)
        stream.on_end.append(on_end)

    @classmethod
    def for_request(
        cls, context: RequestContext[Any], body: Body, **options: Any
    ) -> "GenerationTask":
        """Create the generation that answers this request."""
        request = context.request
        context.check_stream_id(request.uuid)
        options |= {"stream_id": request.uuid, "received": request.received}
        task = cls(context, context.model, body, **options)
        context.reply_from(task.stream)
        return task

    async def run(self) -> None:
        """Return when the generation has ended. Its result or error is then in the stream."""
        try:
            with self.stream.cancel_scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                await self._generate()
        except Exception as cause:
            self.stream.on_error(as_stoker_error(cause))

    async def _generate(self) -> None:
        context, stream, name = self._context, self.stream, self.stream.model.name
        spec = replace(self._spec, body=await apply_engine(context, stream.model, self._spec.body))
        files = await context.fetch(stream.model)
        if self._resume.digest and not files.has_digest(self._resume.digest):
            raise ModelChangedError(f"{name} has changed since this generation began")
        async with context.use_model(stream.model, files, stream=stream) as lease:
            if not isinstance(model := lease.model, GenerativeModel):
                message = f"{name} is {model.description}, which cannot generate text"
                raise InvalidRequestError(message, param="model")
            size = model.context_size_for(stream.model.options)
            size = min(size, self._resume.context_size or size)
            spec = replace(spec, body=with_defaults(spec.body, model.sampling))
            spec = replace(spec, history=context.session.output_history(model))
            prepared = await self._prepare(spec, model, size)
            if stream.ended:
                return
            if prepared.generation.cache_miss:
                stream.chunk_observers.append(partial(_log_cache_miss, self._stream_id))
            prompt_tokens = prepared.generation.prompt_tokens
            info = StreamInfo(spec.seed, spec.created, files.digest, size, prompt_tokens, name)
            info.sampling = model.sampling.overridden_by(spec.body)
            suspect = context.crashes >= CRASHES_TO_RUN_ALONE
            stream.start(prepared, info, suspect=suspect)
            if suspect:
                await stream.wait_for_progress()
            lease.end_quarantine()
            await anyio.sleep_forever()  # Hold the model until the stream's end cancels this.

    async def _prepare(
        self, spec: GenerationSpec, model: GenerativeModel, context_size: int
    ) -> PreparedGeneration:
        """Render, tokenize, compile the grammar and encode the images, all on other threads."""
        context, decode_loop = self._context, self._context.server.decode_loop
        prepared = await anyio.to_thread.run_sync(
            lambda: decode_loop.prepare(Generation(spec, model, context_size)),
            limiter=context.session.prepare_threads,
        )
        tiles, prompt_tokens = prepared.generation.tiles.values(), prepared.generation.prompt_tokens

        def encode_images(report: ProgressCallback) -> None:
            on_progress = partial(report, "prefill", 0, prompt_tokens)
            encoded = model.image_encoder.encode(tiles, decode_loop.compute_lock, on_progress)
            decode_loop.counters.tiles_encoded += encoded

        if any(tile.raw for tile in tiles):
            await run_cancellable(encode_images, context.report)
        return prepared


def _log_cache_miss(stream_id: str, chunk: Chunk) -> None:
    if miss := chunk.usage and chunk.usage.extra.cache_miss:
        log.info(
            "%s: missed the prefix cache: %s differs from a recent chat, after %d tokens, so %d"
            " repeated tokens were computed again",
            *(stream_id, miss.param, miss.matched_tokens, miss.repeated_tokens),
            extra=request_extra(stream_id),
        )


async def compute_embeddings(
    context: LoadContext, spec: ModelSpec, body: EmbeddingRequest, encoding: Encoding | None = None
) -> CreateEmbeddingResponse:
    async with context.use_model(spec) as (model, _):
        if isinstance(model, RerankerModel):
            message = f"{spec.name} is a reranker, which gives scores and not embeddings"
            raise InvalidRequestError(message, param="model")
        if not isinstance(model, EmbeddingModel):
            raise InvalidRequestError(
                f"{spec.name} is not an embedding model. To use it as one all the same, give"
                " it a catalogue entry whose `model_type` is `embedding`.",
                param="model",
            )
        size, compute_lock = (
            model.context_size_for(spec.options),
            context.server.decode_loop.compute_lock,
        )
        async with context.session.embed_threads[body.priority or "normal"]:
            work = partial(model.embed, body, spec.name, size, compute_lock, encoding)
            return await run_cancellable(work, context.report)


async def rerank_documents(
    context: LoadContext, spec: ModelSpec, body: RerankRequest
) -> RerankResponse:
    threads = context.session.embed_threads[body.priority or "normal"]
    async with context.use_model(spec) as (model, _), threads:
        if not isinstance(model, RerankerModel):
            message = f"{spec.name} is {model.description}, and not a reranker"
            raise InvalidRequestError(message, param="model")
        size = model.context_size_for(spec.options)
        work = partial(model.rerank, body, spec.name, size, context.server.decode_loop.compute_lock)
        return await run_cancellable(work, context.report)


async def apply_engine(context: LoadContext, spec: ModelSpec, body: Body) -> Body:
    """Return the request as its model gets it, after any plugin engine has rewritten it."""
    if (engine_spec := spec.engine_spec) is None:
        return body
    if not isinstance(body, ChatCompletionRequest):
        message = f"{spec.name} has an engine, so it takes only chats"
        raise InvalidRequestError(message, param="model")
    engine = context.server.plugins.engine(engine_spec.engine)
    with as_plugin_error(f"The engine {engine_spec.engine}"):
        result = await engine(msgspec.to_builtins(body), _PluginEngineContext(context, engine_spec))
        rewritten = validate(without_ignored_fields(dict(result)), ChatCompletionRequest)
        if (rewritten.n, rewritten.model) != (body.n, body.model):
            raise ValueError("an engine cannot change `n` or `model`")
    return rewritten


class _PluginEngineContext:
    """The `EngineContext` through which a plugin's engine calls other models."""

    def __init__(self, context: LoadContext, engine_spec: EngineSpec) -> None:
        self._context = context
        self._resolve = partial(context.server.catalogue.for_engine, context.session, engine_spec)
        self.settings: Mapping[str, Any] = engine_spec.settings
        self.state = context.session.engine_states.setdefault(engine_spec.engine, {})

    async def chat(self, *, model: str, **request: Any) -> ChatCompletion:
        body = validate(without_ignored_fields(request), ChatCompletionRequest)
        task = GenerationTask(
            self._context,
            self._resolve(model),
            body,
            stream_id=uuid.uuid4().hex,
            received=time.monotonic(),
        )
        task.stream.progress_observers.append(self._context.report)
        try:
            await task.run()
        finally:
            task.stream.on_error(AbortedError("The request that wanted this has ended"))
        # If the outer request was interrupted too, it is cancelled here.
        await anyio.lowlevel.checkpoint()
        if error := task.stream.error:
            raise error
        response: ChatCompletion = task.stream.result
        if any(choice.finish_reason == "abort" for choice in response.choices):
            raise AbortedError(f"The call to {model} was interrupted")
        return response

    async def embed(self, *, model: str, **request: Any) -> CreateEmbeddingResponse:
        body = validate(without_ignored_fields(request), EmbeddingRequest)
        return await compute_embeddings(self._context, self._resolve(model), body)
