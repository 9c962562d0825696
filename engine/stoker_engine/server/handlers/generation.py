"""Handlers for completions and their streams, embeddings, reranking and the tokenizer."""

import time
from collections.abc import Awaitable
from typing import Any

import anyio

from stoker_engine.models.embedding import PoolingModel
from stoker_engine.models.model import GenerativeModel, LoadedModel
from stoker_engine.server.context import REPLY_LATER, RequestContext
from stoker_engine.server.handlers import answers
from stoker_engine.server.inference import (
    GenerationTask,
    apply_engine,
    compute_embeddings,
    rerank_documents,
)
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.embeddings import CreateEmbeddingResponse
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import (
    Body,
    ChatCompletionRequest,
    CompletionRequest,
    without_ignored_fields,
)
from stoker_protocol.rerank import RerankResponse

_MAX_TOKENIZED_LENGTH = 2**22

_CompletionContext = RequestContext[m.ChatParams | m.CompletionParams]


def open_stream(context: _CompletionContext) -> Awaitable[object]:
    if context.params.request.durable:
        return answers.create(context, streamed=True)
    task = _create_task(context, streamed=True)
    session, uuid = context.session, context.request.uuid
    session.latest_stream = uuid
    # A client that was not pulling has missed the cancellation, and is resuming a "lost" stream.
    if context.params.resume and (session.key, uuid) in context.server.cancelled:
        task.stream.interrupt()
    return task.run()


def complete(context: _CompletionContext) -> Awaitable[object]:
    if context.params.request.durable:
        return answers.create(context, streamed=False)
    return _create_task(context, streamed=False).run()


def _create_task(context: _CompletionContext, *, streamed: bool) -> GenerationTask:
    body, resume = context.params.request, context.params.resume
    if context.params.detach:
        raise InvalidRequestError("Only a `durable` request can detach", param="detach")
    task = GenerationTask.for_request(context, body, resume=resume, streamed=streamed)
    context.record_last_answer()
    return task


def pull_chunks(context: RequestContext[m.PullParams]) -> object:
    params = context.params
    return _pull(context, params.stream_id, params.after, params.gather_seconds)


def pull_one_chunk(context: RequestContext[m.OptionalStreamParams | None]) -> object:
    return _pull(context, context.params.stream_id if context.params else None, None, 0)


def _pull(
    context: RequestContext[Any], stream_id: str | None, after: int | None, gather_seconds: float
) -> object:
    context.server.admission.check_unanswered(len(context.session.unanswered))
    context.session.find_stream(stream_id).pull(context.request, after, gather_seconds)
    return REPLY_LATER


def interrupt(context: RequestContext[m.OptionalStreamParams | None]) -> None:
    context.session.interrupt(context.params.stream_id if context.params else None)


def close_stream(context: RequestContext[m.StreamParams]) -> None:
    context.session.close_stream(context.params.stream_id)


async def embed(context: RequestContext[m.EmbeddingParams]) -> CreateEmbeddingResponse:
    body, encoding = context.params.request, context.request.encoding
    return await compute_embeddings(context, context.model, body, encoding)


async def rerank(context: RequestContext[m.RerankParams]) -> RerankResponse:
    return await rerank_documents(context, context.model, context.params.request)


async def tokenize(context: RequestContext[m.TokenizeParams]) -> list[int]:
    """Return the tokens that the model would be given. An image's tokens are shown as -1."""
    params, session = context.params, context.session
    body: Body = CompletionRequest(prompt=params.text or "")
    if params.text is None:
        chat = without_ignored_fields({"messages": params.messages, "tools": params.tools})
        body = params.request or validate(chat, ChatCompletionRequest)
        body = await apply_engine(context, context.model, body)

    def encode(model: LoadedModel) -> list[int]:
        if isinstance(model, GenerativeModel):
            if isinstance(body, CompletionRequest) and not body.prompt:
                return []
            now, scope = int(time.time()), session.cache_scope
            builder = model.prompt_builder.with_template(context.model.options.chat_template)
            [prompt] = builder.build(body, now, _MAX_TOKENIZED_LENGTH, scope)
            return [max(token, -1) for token in prompt.tokens]
        if isinstance(model, PoolingModel) and isinstance(body, CompletionRequest):
            return model.tokenize(str(body.prompt))
        raise InvalidRequestError(f"{context.model.name} is {model.description}, and takes no chat")

    async with context.use_model(context.model) as (model, _):
        return await anyio.to_thread.run_sync(encode, model, limiter=session.prepare_threads)


async def detokenize(context: RequestContext[m.DetokenizeParams]) -> str:
    def decode(model: LoadedModel) -> str:
        model.vocabulary.check_ids(context.params.tokens, "tokens")
        return model.vocabulary.decode(context.params.tokens)

    async with context.use_model(context.model) as (model, _):
        threads = context.session.prepare_threads
        return await anyio.to_thread.run_sync(decode, model, limiter=threads)
