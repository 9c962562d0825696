"""The request kinds that carry on from a client's earlier ones: its chat, and its raw sequence."""

from collections.abc import Callable
from functools import partial
from io import StringIO

from stoker_engine.plugins.registry import PluginRegistry
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.server.pipeline import Pipeline
from stoker_engine.server.repeats import Exchange
from stoker_engine.server.session import Memory, Session
from stoker_protocol.codec import validate
from stoker_protocol.completions import ChatCompletion, Chunk, Completion
from stoker_protocol.errors import AbortedError, StateLostError
from stoker_protocol.messages import (
    ForwardParams,
    GenerateParams,
    GenerateProgressCallback,
    Resume,
)
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    without_ignored_fields,
)
from stoker_protocol.results import GenerateProgress

_PROGRESS_CHARACTERS_PER_TOKEN = 2**14
_MOST_MODELS_WITH_PROCESSORS = 64


class Dialogue:
    """Each request has the `memory` that its client had when the request arrived."""

    def __init__(self, pipeline: Pipeline, plugins: PluginRegistry) -> None:
        self._pipeline, self._plugins = pipeline, plugins

    def generate(
        self,
        session: Session,
        memory: Memory,
        call: Exchange,
        params: GenerateParams,
        spec: ModelSpec,
    ) -> None:
        asked = memory.build_request(params.input, params.gen_config or {})
        body = validate(without_ignored_fields(asked), ChatCompletionRequest)

        def finish(answer: ChatCompletion) -> None:
            call.reply(memory.record_answer(asked, answer))

        resume = Resume(crashes=params.crashes)
        stream = self._pipeline.generate(session, call.relay(finish), body, spec, resume)
        if memory is session.memory:
            stream.observers.append(session.last_answers.track(spec.name))
        if params.stream_interval:
            stream.observers.append(ProgressText(call.uuid, params.stream_interval, call.tell).add)

    def forward(
        self,
        session: Session,
        memory: Memory,
        call: Exchange,
        params: ForwardParams,
        spec: ModelSpec,
    ) -> None:
        """The prefix cache holds the sequence's state, so this is a completion of one token."""
        if params.position not in (None, 0, held := len(memory.tokens)):
            message = f"`position` is {params.position}, and this worker has {held} tokens"
            raise StateLostError(message, position=held)
        tokens = [*([] if params.position == 0 else memory.tokens), *params.input_ids]
        name, sampled = session.model_aliases.identify(spec.name), list[int]()
        memory.forwards = number = memory.forwards + 1

        def finish(_: Completion) -> None:
            if not sampled:
                return call.fail(AbortedError("The call was interrupted"))
            if number > memory.latest_forward:
                memory.tokens, memory.latest_forward = tokens, number
            call.reply(sampled[0])

        seed = spec.options.seed
        body = CompletionRequest(prompt=[tokens], max_tokens=1, stop=[])
        body.seed = None if seed is None else seed // 2 + len(tokens)  # A new draw for each token.
        stream = self._pipeline.generate(
            session,
            call.relay(finish),
            body,
            spec,
            Resume(crashes=params.crashes),
            processors=partial(self._processors, memory, name, spec),
        )
        stream.observers.append(
            lambda chunk: sampled.extend(t.id for choice in chunk.choices for t in choice.tokens)
        )

    def _processors(self, memory: Memory, name: str, spec: ModelSpec) -> list[LogitProcessor]:
        """This runs on a preparation thread, once the model is loaded."""
        if (known := memory.processors.get(name)) is None:
            known = self._plugins.logit_processors(*spec.aliases, spec.source)
            kept = list(memory.processors.items())[-_MOST_MODELS_WITH_PROCESSORS:]
            memory.processors = dict(kept) | {name: known}
        return known


class ProgressText:
    """Sends `generate`'s text so far. Each message has all of it, so a long one goes less often."""

    def __init__(
        self, uuid: str, interval: int, send: Callable[[GenerateProgressCallback], object]
    ) -> None:
        self._uuid, self._interval, self._send = uuid, interval, send
        self._text = StringIO()
        self._step = self._sent_at = 0

    def add(self, chunk: Chunk) -> None:
        for token in (token for choice in chunk.choices for token in choice.tokens):
            self._text.write(token.text if token.part == "content" else "")
            self._step += 1
            allowance = (self._step - self._sent_at) * _PROGRESS_CHARACTERS_PER_TOKEN
            if self._step % self._interval == 0 and self._text.tell() <= allowance:
                self._sent_at = self._step
                progress = GenerateProgress(self._step, self._text.getvalue())
                self._send(GenerateProgressCallback(self._uuid, progress))
