"""A generation: a request, a seed and the tokens so far.

It is built on a preparation thread, and then belongs to the decode thread.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from stoker_engine.backend.context import Patches
from stoker_engine.models.model import GenerativeModel
from stoker_engine.output.choice import Choice
from stoker_engine.output.config import OutputConfig, build_output_config
from stoker_engine.output.logprobs import PromptEcho, check_size
from stoker_engine.output.sampler import Floats
from stoker_engine.prompt.builder import Prompt
from stoker_engine.scheduling.ngram_proposer import NgramProposer
from stoker_engine.scheduling.sequence import RANKS, Sequence, Slice
from stoker_protocol.chunks import ChoiceDelta, ChunkWriter
from stoker_protocol.completions import Chunk, Timings, Usage
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.messages import ResumedChoice
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body, CompletionRequest


@dataclass(frozen=True, kw_only=True)
class GenerationSpec:
    """What is settled about a generation before its model is at hand."""

    body: Body
    client: object
    cache_scope: str
    speculate: bool
    seed: int
    created: int
    received: float
    replay: list[ResumedChoice]
    writer: ChunkWriter
    processors: Callable[[], list[LogitProcessor]]
    """Gives those of one choice."""


class Generation:
    def __init__(self, order: GenerationSpec, model: GenerativeModel, context_size: int) -> None:
        body = order.body
        model.vocabulary.check_ids(body.logit_bias or (), "logit_bias")
        prompts = list(
            model.prompt_builder.build(body, order.created, context_size, order.cache_scope)
        )
        rules = build_output_config(body, model, prompts[0].ending)
        self.model = model
        self.tiles = prompts[0].tiles
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.rank = RANKS[body.priority or "normal"]
        self._order = order
        self._first_token: float | None = None
        self._prefill_began: float | None = None
        self._sampled = 0
        self.choices: dict[Sequence, Choice] = {}
        self._by_prompt: list[tuple[Prompt, list[Sequence]]] = []
        for prompt in prompts:
            room = context_size - len(prompt.tokens)
            sequences = [self._add(prompt, room, rules) for _ in range(body.n)]
            self._by_prompt.append((prompt, sequences))
        self.sequences = list(self.choices)
        """By the index of their choice."""
        if order.replay:
            self._replay(order.replay)
        self._echoes: dict[Sequence, PromptEcho] = {}
        if isinstance(body, CompletionRequest) and body.echo:
            self._add_echoes(body)

    def _add_echoes(self, body: CompletionRequest) -> None:
        """The echo is sent with a choice's first token, so one that resumes has had it."""
        check_size(body, self.prompt_tokens)
        for given, (prompt, sequences) in zip(body.prompts, self._by_prompt, strict=True):
            echo = PromptEcho(given, prompt.tokens, body.alternatives, self.model.vocabulary)
            for sequence in sequences:
                self._echoes[sequence] = echo
                sequence.scorer = None if self.choices[sequence].generated else echo

    def _add(self, prompt: Prompt, room: int, rules: OutputConfig) -> Sequence:
        order = self._order
        # Another choice, or the same request again, needs the state just before the last token.
        checkpoints = {*prompt.boundaries, len(prompt.tokens) - 1}
        choice = Choice(
            len(self.choices),
            order.body,
            order.seed,
            prompt.tokens,
            room,
            rules,
            order.processors(),
        )
        sequence = Sequence(
            list(prompt.tokens),
            order.client,
            self.rank,
            () if self.model.context.can_truncate else checkpoints,
            order.cache_scope,
            max_length=len(prompt.tokens) + choice.limit,
            proposer=NgramProposer()
            if order.speculate and self.model.context.can_roll_back
            else None,
            tiles={span: tile.causal for span, tile in prompt.tiles.items()},
        )
        self.choices[sequence] = choice
        return sequence

    def _replay(self, replay: list[ResumedChoice]) -> None:
        if len(replay) != len(self.choices):
            message = f"`resume` has {len(replay)} choices, and the request {len(self.choices)}"
            raise InvalidRequestError(message, param="resume")
        for (sequence, choice), given in zip(self.choices.items(), replay, strict=True):
            self.model.vocabulary.check_ids(given.tokens, "resume")
            for token in given.tokens:
                if choice.finish_reason:
                    message = f"`resume` has tokens past the end of choice {choice.index}"
                    raise InvalidRequestError(message, param="resume")
                choice.accept(token)
            sequence.tokens += given.tokens
            if given.finished and not choice.finish_reason:
                choice.abort()

    @property
    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence, choice in self.choices.items() if not choice.finish_reason]

    @property
    def distinct_sequences(self) -> list[Sequence]:
        """The unfinished ones, with only one of each prompt's choices that have no tokens yet."""
        found = []
        for _, sequences in self._by_prompt:
            running = [each for each in sequences if not self.choices[each].finish_reason]
            found += [each for each in running if self.choices[each].generated]
            found += [each for each in running if not self.choices[each].generated][:1]
        return found

    @property
    def done(self) -> bool:
        return all(choice.finish_reason for choice in self.choices.values())

    def patches(self, part: Slice) -> Patches:
        """What the stand-in tokens of this slice stand for."""
        start = len(part.slot.tokens)
        span, tile = next(each for each in self.tiles.items() if start in each[0])
        return tile.patches(start - span.start, len(part.tokens))

    def note_prefill(self, began: float) -> None:
        self._prefill_began = self._prefill_began or began

    def score_prompt(self, part: Slice, rows: list[Floats]) -> None:
        self._echoes[part.sequence].score(part.end - len(part.tokens), rows)

    def advance(
        self, sequence: Sequence, rows: list[Floats], draft: list[int]
    ) -> list[ChoiceDelta]:
        """Sample a token, and one more for each guess in `draft` that turns out right.

        Then take those that a grammar forces, which the next step reads all at once.
        """
        choice, pieces = self.choices[sequence], []
        if self._order.body.only_echoes:
            choice.finish_reason = "length"
            return self._with_echo(
                sequence, [ChoiceDelta(choice.index, True, finish_reason="length")]
            )
        for logits, guess in zip(rows, [*draft, None], strict=True):
            pieces.append(piece := choice.advance(logits))
            if piece.finish_reason or (piece.token and piece.token.id) != guess:
                break
        pieces += (forced := choice.fast_forward())
        sequence.forced = len(forced)
        sequence.tokens += [piece.token.id for piece in pieces if piece.token]
        self._first_token = self._first_token or time.monotonic()
        self._sampled += len(pieces)
        return self._with_echo(sequence, pieces) if self._echoes else pieces

    def _with_echo(self, sequence: Sequence, pieces: list[ChoiceDelta]) -> list[ChoiceDelta]:
        echo = self._echoes[sequence].echo
        for piece in pieces:
            piece.offset += len(echo.text)
            piece.echo = echo if piece.first else None
        return pieces

    def abort(self) -> list[Chunk]:
        return self.write([self.choices[sequence].abort() for sequence in self.unfinished])

    def write(self, pieces: list[ChoiceDelta]) -> list[Chunk]:
        if self.done:
            return self._order.writer.write_last(pieces, self.usage())
        return [self._order.writer.write(piece) for piece in pieces]

    def usage(self) -> Usage:
        cached = sum(
            min(len(prompt.tokens), *(each.cached_tokens or 0 for each in sequences))
            for prompt, sequences in self._by_prompt
        )
        now = time.monotonic()
        timings = Timings(e2e_latency_s=now - self._order.received)
        if self._first_token and self._prefill_began:
            timings.time_to_first_token_s = self._first_token - self._order.received
            prefill = max(self._first_token - self._prefill_began, 1e-9)
            timings.prefill_tokens_per_s = (self.prompt_tokens - cached) / prefill
            if self._sampled > 1:
                decoding = max(now - self._first_token, 1e-9)
                timings.time_per_output_token_s = decoding / (self._sampled - 1)
                timings.decode_tokens_per_s = (self._sampled - 1) / decoding
        completion = sum(choice.generated for choice in self.choices.values())
        reasoning = sum(choice.reasoning_tokens for choice in self.choices.values())
        return Usage.of(self.prompt_tokens, completion, reasoning, cached, timings)
