"""Handlers for the requests that continue a client's earlier ones: its chat and raw sequence."""

from collections.abc import Awaitable, Callable
from functools import partial
from io import StringIO

from stoker_engine.server.context import RequestContext
from stoker_engine.server.inference import GenerationTask
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.completions import Chunk, Completion
from stoker_protocol.errors import AbortedError, InvalidRequestError, StateLostError
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    without_ignored_fields,
)
from stoker_protocol.results import GenerateProgress

_PROGRESS_CHARACTERS_PER_TOKEN = 2**14
_MAX_MODELS_WITH_PROCESSORS = 64


def generate(context: RequestContext[m.GenerateParams]) -> Awaitable[None]:
    params, conversation, request = context.params, context.conversation, context.request
    fields = conversation.build_request(params.input, params.gen_config or {})
    body = validate(without_ignored_fields(fields), ChatCompletionRequest)
    if body.durable:
        raise InvalidRequestError("The built-in chat cannot be `durable`", param="durable")
    task = GenerationTask.for_request(context, body)
    task.stream.convert_response = partial(conversation.record_answer, fields)
    context.record_last_answer()
    if params.stream_interval:
        send = partial(request.notify, droppable=True)
        progress = TextProgressSender(request.uuid, params.stream_interval, send)
        task.stream.chunk_observers.append(progress.add)
    return task.run()


def forward(context: RequestContext[m.ForwardParams]) -> Awaitable[None]:
    """The prefix cache holds the raw sequence's KV state, so this is a one-token completion."""
    params, conversation = context.params, context.conversation
    if params.position not in (None, 0, length := len(conversation.tokens)):
        message = f"`position` is {params.position}, and this worker has {length} tokens"
        raise StateLostError(message, position=length)
    tokens = [*([] if params.position == 0 else conversation.tokens), *params.input_ids]
    conversation.forwards_begun = number = conversation.forwards_begun + 1
    sampled: list[int] = []

    def collect(chunk: Chunk) -> None:
        sampled.extend(token.id for choice in chunk.choices for token in choice.tokens)

    def finish(_: Completion) -> int:
        if not sampled:
            raise AbortedError("The call was interrupted")
        if number > conversation.latest_forward:
            conversation.tokens, conversation.latest_forward = tokens, number
        return sampled[0]

    body = CompletionRequest(prompt=[tokens], max_tokens=1, stop=[])
    if (seed := context.model.options.seed) is not None:
        body.seed = seed // 2 + len(tokens)  # Each token needs a different random draw.
    name = context.session.model_aliases.identify(context.model.name)
    processors = partial(_raw_sequence_processors, context, name)
    task = GenerationTask.for_request(context, body, processors=processors)
    task.stream.chunk_observers.append(collect)
    task.stream.convert_response = finish
    return task.run()


def _raw_sequence_processors(
    context: RequestContext[m.ForwardParams], name: str
) -> list[LogitProcessor]:
    """These keep their state between requests. This runs on a preparation thread."""
    conversation, model = context.conversation, context.model
    if (processors := conversation.processors.get(name)) is None:
        processors = context.server.plugins.logit_processors(*model.aliases, model.source)
        latest = list(conversation.processors.items())[-_MAX_MODELS_WITH_PROCESSORS:]
        conversation.processors = dict(latest) | {name: processors}
    return processors


def reset_chat(context: RequestContext[m.ResetParams | None]) -> None:
    keep_stats = bool(context.params and context.params.keep_stats)
    context.session.reset_conversation(keep_stats=keep_stats)


def get_message(context: RequestContext[m.ModelParams | None]) -> str:
    return context.session.last_answers.message(context.params.model_id if context.params else None)


def get_stats_text(context: RequestContext[m.ModelParams | None]) -> str:
    return context.session.last_answers.stats(context.params.model_id if context.params else None)


class TextProgressSender:
    """Sends `generate`'s text so far, every `interval` tokens.

    Each message holds the whole text, so a long text is sent less often to keep the cost linear.
    """

    def __init__(
        self, uuid: str, interval: int, send: Callable[[m.GenerateProgressCallback], object]
    ) -> None:
        self._uuid, self._interval, self._send = uuid, interval, send
        self._text = StringIO()
        self._step = self._last_sent_step = 0

    def add(self, chunk: Chunk) -> None:
        for token in (token for choice in chunk.choices for token in choice.tokens):
            self._text.write(token.text if token.part == "content" else "")
            self._step += 1
            max_length = (self._step - self._last_sent_step) * _PROGRESS_CHARACTERS_PER_TOKEN
            if self._step % self._interval == 0 and self._text.tell() <= max_length:
                self._last_sent_step = self._step
                progress = GenerateProgress(self._step, self._text.getvalue())
                self._send(m.GenerateProgressCallback(self._uuid, progress))
