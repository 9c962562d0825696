"""The request kinds that carry on from a client's earlier ones: its chat, and its raw sequence."""

from itertools import count

from stoker_engine.plugins.registry import Plugins
from stoker_engine.pool.entry import Wanted
from stoker_engine.server.call import Call, Relay
from stoker_engine.server.pipeline import Pipeline
from stoker_engine.server.session import Session
from stoker_protocol.codec import validate
from stoker_protocol.completions import ChatCompletion, Chunk, Completion
from stoker_protocol.errors import AbortedError, StateLostError
from stoker_protocol.messages import (
    ForwardParams,
    GenerateParams,
    GenerateProgressCallback,
    Resume,
)
from stoker_protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    generate_request,
    with_answer,
    without_noise,
)
from stoker_protocol.results import GenerateProgress


class Dialogue:
    def __init__(self, pipeline: Pipeline, plugins: Plugins) -> None:
        self._pipeline, self._plugins = pipeline, plugins

    def generate(
        self, session: Session, call: Call, params: GenerateParams, wanted: Wanted
    ) -> None:
        asked = generate_request(session.memory.chat, params.input, params.gen_config or {})
        body, memory = validate(without_noise(asked), ChatCompletionRequest), session.memory
        steps, texts = count(1), list[str]()

        def on_chunk(chunk: Chunk) -> None:
            for token in (token for choice in chunk.choices for token in choice.tokens):
                texts.append(token.text if token.part == "content" else "")
                if params.stream_interval and (step := next(steps)) % params.stream_interval == 0:
                    progress = GenerateProgress(step, "".join(texts))
                    call.tell(GenerateProgressCallback(call.uuid, progress), droppable=True)

        def finish(answer: ChatCompletion) -> None:
            memory.chat = with_answer(asked, answer)
            call.reply(answer.choices[0].message.content or "")

        resume = Resume(crashes=params.crashes)
        stream = self._pipeline.generate(session, Relay.of(call, finish), body, wanted, resume)
        stream.observers += [session.recap.follow(wanted.name), on_chunk]

    def forward(self, session: Session, call: Call, params: ForwardParams, wanted: Wanted) -> None:
        """The prefix cache holds the sequence's state, so this is a completion of one token."""
        memory, sampled = session.memory, list[int]()
        if params.position not in (None, 0, held := len(memory.tokens)):
            message = f"`position` is {params.position}, and this worker has {held} tokens"
            raise StateLostError(message, position=held)
        tokens = [*([] if params.position == 0 else memory.tokens), *params.input_ids]
        if wanted.name not in memory.processors:
            memory.processors[wanted.name] = self._plugins.processors(
                *wanted.aliases, wanted.source
            )

        def finish(_: Completion) -> None:
            if not sampled:
                return call.fail(AbortedError("The call was interrupted"))
            memory.tokens = tokens
            call.reply(sampled[0])

        seed = wanted.options.seed
        body = CompletionRequest(prompt=[tokens], max_tokens=1, stop=[])
        body.seed = None if seed is None else seed // 2 + len(tokens)  # A new draw for each token.
        stream = self._pipeline.generate(
            session,
            Relay.of(call, finish),
            body,
            wanted,
            Resume(crashes=params.crashes),
            processors=lambda: memory.processors[wanted.name],
        )
        stream.observers.append(
            lambda chunk: sampled.extend(t.id for choice in chunk.choices for t in choice.tokens)
        )
