"""Handlers for durable answers."""

import time
from collections.abc import Awaitable
from functools import partial
from typing import Any

import msgspec

from stoker_engine.server.context import RequestContext
from stoker_engine.server.durable.journal import Entry, Identity, StoredRequest
from stoker_engine.server.durable.reader import AnswerReader
from stoker_engine.server.stream import READ_AHEAD
from stoker_protocol import messages as m
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import ChatChunkChoice
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.results import DurableAnswer, RecoveredAnswer

_CompletionContext = RequestContext[m.ChatParams | m.CompletionParams]


def create(context: _CompletionContext, *, streamed: bool) -> Awaitable[object]:
    """Journal a completion request, and answer it from the journal."""
    params = context.params
    if params.detach:
        return _create_detached(context)
    resume = params.resume or m.Resume()
    # A resumed stream must find the answer that it has read a part of, and not begin another.
    name = params.request.durable or ""
    named = m.AnswerParams(name, namespace=params.namespace)

    async def find() -> Entry:
        entry = await (_find(context, named) if resume.after else _journal_request(context))
        if resume.after and resume.created != int(entry.answer.created):
            message = f"The name {name!r} now belongs to another answer"
            raise InvalidRequestError(message, param="durable")
        return entry

    reader = _open_reader(context, context.request.uuid, resume.after * streamed, streamed=streamed)
    context.record_last_answer()
    return reader.run(find)


def attach(context: RequestContext[m.AttachParams]) -> Awaitable[None]:
    params = context.params
    stream_id = params.stream_id or context.request.uuid
    reader = _open_reader(context, stream_id, params.after, streamed=True)
    return reader.run(partial(_find, context, params))


async def list_answers(context: RequestContext[m.NamespaceParams | None]) -> list[DurableAnswer]:
    identity = _identity(context, context.params or m.NamespaceParams())
    return await context.server.answers.journal.answers_of(identity)


async def describe(context: RequestContext[m.AnswerParams]) -> DurableAnswer:
    return (await _find(context, context.params)).answer


async def recover(context: RequestContext[m.RecoverParams]) -> RecoveredAnswer:
    answers, options = context.server.answers, context.params.options
    if options and options.continue_generation:
        reader = AnswerReader(answers, after=0, streamed=False)
        reader.progress_observers.append(context.request.progress_callback(""))
        await reader.run(partial(_find, context, context.params))
        if reader.error:
            raise reader.error
    entry = await _find(context, context.params)
    accumulator, response, texts, position = ChunkAccumulator(), None, [], 0
    while position < entry.answer.chunks:
        _, chunks = await answers.journal.read(entry, position, READ_AHEAD)
        for chunk in chunks[: entry.answer.chunks - position]:
            response = accumulator.add(chunk)
            for choice in (each for each in chunk.choices if each.index == 0):
                text = choice.delta.content if isinstance(choice, ChatChunkChoice) else choice.text
                texts.append(text or "")
        position += len(chunks)
    fields = msgspec.structs.asdict(entry.answer)
    return RecoveredAnswer(**fields, recovered_text="".join(texts), response=response)


async def cancel(context: RequestContext[m.AnswerParams]) -> DurableAnswer:
    return (await context.server.answers.cancel(await _find(context, context.params))).answer


async def delete(context: RequestContext[m.AnswerParams]) -> None:
    params = context.params
    await context.server.answers.delete(_identity(context, params), params.session_id, params.id)


async def _create_detached(context: _CompletionContext) -> DurableAnswer:
    entry = await _journal_request(context)
    await context.server.answers.resume(entry, retry=True)
    return entry.answer


async def _journal_request(context: _CompletionContext) -> Entry:
    params, session, model = context.params, context.session, context.model
    body = params.request
    context.server.admission.check_sampling(body, body.choice_count)
    chat, text = (body, None) if isinstance(body, ChatCompletionRequest) else (None, body)
    answer = DurableAnswer(
        name=body.durable or "",
        id=context.request.uuid,
        model_id=model.name,
        chat=chat is not None,
        choices=body.choice_count,
        created=time.time(),
    )
    # An engine's settings can name any other entry.
    needed = session.catalogue if model.engine_spec else model.aliases
    catalogue = [session.catalogue[each] for each in needed if each in session.catalogue]
    request = StoredRequest(chat, text, model.options, catalogue, session.cache_scope)
    entry = Entry(_identity(context, params), answer, client=repr(session.key))
    return await context.server.answers.create(entry, request, params.metadata)


def _open_reader(
    context: RequestContext[Any], stream_id: str, after: int, *, streamed: bool
) -> AnswerReader:
    context.check_stream_id(stream_id)
    streams = context.session.streams.values()
    context.server.admission.check_streams(sum(not each.ended for each in streams))
    reader = AnswerReader(context.server.answers, after=after, streamed=streamed)
    context.reply_from(reader, stream_id)
    if streamed:
        context.session.latest_stream = stream_id
    return reader


async def _find(context: RequestContext[Any], params: m.AnswerParams) -> Entry:
    journal = context.server.answers.journal
    return await journal.find(_identity(context, params), params.session_id, params.id)


def _identity(
    context: RequestContext[Any], params: m.NamespaceParams | m.GenerationParams
) -> Identity:
    return context.server.answers.identity_of(context.session, params.namespace)
