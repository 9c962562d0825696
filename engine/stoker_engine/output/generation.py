"""A generation is a request, a seed and the tokens so far.

It is built on a preparation thread, and then belongs to the decode thread.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_engine.backend.context import Patches
from stoker_engine.models.model import GenerativeModel
from stoker_engine.output.choice import Choice
from stoker_engine.output.config import OutputConfig, build_output_config
from stoker_engine.output.logprobs import PromptEcho, check_echo_size
from stoker_engine.output.sampler import Floats
from stoker_engine.prompt.builder import Prompt
from stoker_engine.prompt.cache_miss import MIN_REPEATED_TOKENS
from stoker_engine.scheduling.proposer import OutputHistory, PredictedText, SuffixProposer
from stoker_engine.scheduling.sequence import RANKS, Sequence, Slice
from stoker_protocol.chunks import ChoiceDelta, ChunkWriter
from stoker_protocol.completions import Chunk, Timings, Usage
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.messages import ResumedChoice
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body, CompletionRequest


@dataclass(frozen=True, kw_only=True)
class GenerationSpec:
    """The inputs of a generation that are known before its model is loaded."""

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
    """Creates the logit processors for one choice."""
    chat_template: str | None = None
    """The template that overrides the model's own."""
    history: OutputHistory = field(default_factory=OutputHistory)
    """This client's earlier answers from this model, which drafts are taken from."""


class Generation:
    """One request's choices, each with the sequence that the scheduler runs for it."""

    def __init__(self, spec: GenerationSpec, model: GenerativeModel, context_size: int) -> None:
        body = spec.body
        model.vocabulary.check_ids(body.logit_bias or (), "logit_bias")
        builder = model.prompt_builder.with_template(spec.chat_template)
        prompts = list(builder.build(body, spec.created, context_size, spec.cache_scope))
        config = build_output_config(body, model, builder, prompts[0])
        self.model = model
        self.tiles = prompts[0].tiles
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.rank = RANKS[body.priority or "normal"]
        self._spec = spec
        self._first_token_at: float | None = None
        self._prefill_began_at: float | None = None
        self._sampled = 0
        self._prediction = None
        if body.prediction and (text := body.prediction.text):
            self._prediction = PredictedText(model.vocabulary.encode_continuation(text))
        self.choices: dict[Sequence, Choice] = {}
        self._by_prompt: list[tuple[Prompt, list[Sequence]]] = []
        for prompt in prompts:
            context_left = context_size - len(prompt.tokens)
            sequences = [self._add_choice(prompt, context_left, config) for _ in range(body.n)]
            self._by_prompt.append((prompt, sequences))
        self.sequences = list(self.choices)
        """The sequences, in the order of their choices' indexes."""
        if spec.replay:
            self._replay(spec.replay)
        self._echoes: dict[Sequence, PromptEcho] = {}
        if isinstance(body, CompletionRequest) and body.echo:
            self._add_echoes(body)
        self.cache_miss = model.cache_misses.explain(
            body, spec.chat_template, prompts[0].tokens, spec.cache_scope, spec.client
        )

    def _add_echoes(self, body: CompletionRequest) -> None:
        """Set up `echo`. It is sent with a choice's first token, so a resumed choice skips it."""
        check_echo_size(body, self.prompt_tokens)
        for original, (prompt, sequences) in zip(body.prompts, self._by_prompt, strict=True):
            echo = PromptEcho(original, prompt.tokens, body.alternatives, self.model.vocabulary)
            for sequence in sequences:
                self._echoes[sequence] = echo
                sequence.scorer = None if self.choices[sequence].generated else echo

    def _add_choice(self, prompt: Prompt, context_left: int, config: OutputConfig) -> Sequence:
        spec = self._spec
        # Another choice, or a repeat of the request, reuses the state just before the last token.
        checkpoints = {*prompt.boundaries, len(prompt.tokens) - 1}
        choice = Choice(
            len(self.choices),
            spec.body,
            spec.seed,
            prompt.tokens,
            context_left,
            config,
            spec.processors(),
        )
        sequence = Sequence(
            list(prompt.tokens),
            spec.client,
            self.rank,
            () if self.model.context.can_truncate else checkpoints,
            spec.cache_scope,
            max_length=len(prompt.tokens) + choice.max_tokens,
            tiles={span: tile.causal for span, tile in prompt.tiles.items()},
        )
        if spec.speculate:
            predicted = self._prediction.text if self._prediction else ""
            sequence.proposer = SuffixProposer(len(prompt.tokens), spec.history.text, predicted)
            sequence.sample_ahead = choice.sample_ahead
        self.choices[sequence] = choice
        return sequence

    def _replay(self, replay: list[ResumedChoice]) -> None:
        """Rebuild each choice's state from the tokens that it had already generated."""
        if len(replay) != len(self.choices):
            message = f"`resume` has {len(replay)} choices, and the request {len(self.choices)}"
            raise InvalidRequestError(message, param="resume")
        for (sequence, choice), resumed in zip(self.choices.items(), replay, strict=True):
            self.model.vocabulary.check_ids(resumed.tokens, "resume")
            for token in resumed.tokens:
                if choice.finish_reason:
                    message = f"`resume` has tokens past the end of choice {choice.index}"
                    raise InvalidRequestError(message, param="resume")
                choice.accept(token)
            sequence.tokens += resumed.tokens
            if resumed.finished and not choice.finish_reason:
                choice.abort()

    @property
    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence, choice in self.choices.items() if not choice.finish_reason]

    @property
    def distinct_sequences(self) -> list[Sequence]:
        """The unfinished sequences. Choices that still equal their prompt count only once."""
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
        """Return the image embeddings for the placeholder tokens in this slice."""
        start = len(part.slot.tokens)
        span, tile = next(each for each in self.tiles.items() if start in each[0])
        return tile.patches(start - span.start, len(part.tokens))

    def note_prefill(self, began: float) -> None:
        self._prefill_began_at = self._prefill_began_at or began

    def score_prompt(self, part: Slice, rows: list[Floats]) -> None:
        self._echoes[part.sequence].score(part.end - len(part.tokens), rows)

    def advance(
        self, sequence: Sequence, rows: list[Floats], draft: list[int]
    ) -> list[ChoiceDelta]:
        """Sample one token, and one more for each draft token that the samples confirm.

        Then append the tokens that a grammar forces, which the next step decodes in one batch.
        """
        choice, deltas = self.choices[sequence], []
        if self._spec.body.only_echoes:
            choice.finish_reason = "length"
            return self._with_echo(
                sequence, [ChoiceDelta(choice.index, True, finish_reason="length")]
            )
        for logits, draft_token in zip(rows, [*draft, None], strict=True):
            deltas.append(delta := choice.advance(logits))
            if delta.finish_reason or (delta.token and delta.token.id) != draft_token:
                break
        deltas += (forced := choice.fast_forward())
        sequence.forced = len(forced)
        sequence.tokens += [delta.token.id for delta in deltas if delta.token]
        self._first_token_at = self._first_token_at or time.monotonic()
        self._sampled += len(deltas)
        return self._with_echo(sequence, deltas) if self._echoes else deltas

    def _with_echo(self, sequence: Sequence, deltas: list[ChoiceDelta]) -> list[ChoiceDelta]:
        echo = self._echoes[sequence].echo
        for delta in deltas:
            delta.offset += len(echo.text)
            delta.echo = echo if delta.first else None
        return deltas

    def abort(self) -> list[Chunk]:
        return self.write([self.choices[sequence].abort() for sequence in self.unfinished])

    def write(self, deltas: list[ChoiceDelta]) -> list[Chunk]:
        """Turn deltas into chunks. The generation's last chunk carries the usage."""
        if self.done:
            self._spec.history.add(self._answer(self.sequences[0]))
            return self._spec.writer.write_last(deltas, self.usage())
        return [self._spec.writer.write(delta) for delta in deltas]

    def usage(self) -> Usage:
        cached = sum(
            min(len(prompt.tokens), *(each.cached_tokens or 0 for each in sequences))
            for prompt, sequences in self._by_prompt
        )
        now = time.monotonic()
        timings = Timings(e2e_latency_s=now - self._spec.received)
        # The cache may have had a better match, such as a prefix from the disk.
        if self.cache_miss and cached < self.cache_miss.matched_tokens + MIN_REPEATED_TOKENS:
            timings.cache_miss = self.cache_miss
        if self._first_token_at and self._prefill_began_at:
            timings.time_to_first_token_s = self._first_token_at - self._spec.received
            prefill = max(self._first_token_at - self._prefill_began_at, 1e-9)
            timings.prefill_tokens_per_s = (self.prompt_tokens - cached) / prefill
            if self._sampled > 1:
                decoding = max(now - self._first_token_at, 1e-9)
                timings.time_per_output_token_s = decoding / (self._sampled - 1)
                timings.decode_tokens_per_s = (self._sampled - 1) / decoding
        completion = sum(choice.generated for choice in self.choices.values())
        reasoning = sum(choice.reasoning_tokens for choice in self.choices.values())
        usage = Usage.of(self.prompt_tokens, completion, reasoning, cached, timings)
        if prediction := self._prediction:
            accepted = sum(prediction.count_accepted(self._answer(each)) for each in self.sequences)
            details = usage.completion_tokens_details
            details.accepted_prediction_tokens = accepted
            details.rejected_prediction_tokens = len(prediction.text) * len(self.choices) - accepted
        return usage

    def _answer(self, sequence: Sequence) -> list[int]:
        return sequence.tokens[len(sequence.tokens) - self.choices[sequence].generated :]
