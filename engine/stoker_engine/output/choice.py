"""Samples one choice's tokens, and turns each token into a delta."""

import copy
import io

from stoker_engine.output.config import OutputConfig
from stoker_engine.output.detokenizer import DeltaBuilder
from stoker_engine.output.guided_decoding import GuidedDecoder
from stoker_engine.output.logprobs import log_softmax, token_logprob
from stoker_engine.output.sampler import Floats, Sampler
from stoker_engine.parsing.output_parser import ParserState
from stoker_engine.parsing.scanner import ParsedDelta
from stoker_protocol.chunks import ChoiceDelta
from stoker_protocol.completions import FinishReason, Part
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body

# The limits on forced tokens in one step.
_MAX_FORCED_PER_CHOICE = 64
_MAX_FORCED_PER_GENERATION = 512


class Choice:
    """One of a generation's answers. All its state follows from the tokens that it has accepted."""

    def __init__(
        self,
        index: int,
        body: Body,
        seed: int,
        prompt: list[int],
        context_left: int,
        config: OutputConfig,
        processors: list[LogitProcessor],
    ) -> None:
        self._sampler = Sampler(body, seed, index, prompt, config.bias)
        self.sample_ahead = self._sampler.sample_ahead
        self._config = config
        self._processors = processors
        self._parser = copy.copy(config.parser)
        self._delta_builder = DeltaBuilder(self._parser, body.stop_strings)
        self._guided = GuidedDecoder(config, self._parser) if config.needs_guided_decoding else None
        self._max_forced = min(
            max(_MAX_FORCED_PER_GENERATION // config.choices, 1), _MAX_FORCED_PER_CHOICE
        )
        self._alternatives = body.alternatives
        self._content = io.StringIO(newline="")
        self.max_tokens = min(
            body.max_completion_tokens or body.max_tokens or context_left, context_left
        )
        self.index = index
        self.generated = 0
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None

    def advance(self, logits: Floats) -> ChoiceDelta:
        """Sample and accept one token."""
        if self._alternatives is None:
            return self.accept(self._sample(logits))
        logprobs = log_softmax(logits)
        delta = self.accept(token := self._sample(logits))
        delta.logprob = token_logprob(logprobs, token, self._alternatives, self._config.vocabulary)
        return delta

    def fast_forward(self) -> list[ChoiceDelta]:
        """Accept the tokens that a grammar forces without sampling, unless logprobs are needed."""
        deltas: list[ChoiceDelta] = []
        forced: list[int] = []
        while self._guided and self._alternatives is None and not self.finish_reason:
            if len(deltas) == self._max_forced:
                break
            if not (forced := forced or self._guided.forced_tokens(self.reasoning_tokens)):
                break
            deltas.append(self.accept(forced.pop(0)))
        return deltas

    def accept(self, token: int) -> ChoiceDelta:
        """Add a token, whether it was sampled, forced or replayed."""
        self._sampler.accept(token)
        for processor in self._processors:
            processor.process_sampled_token(token)
        self.generated += 1
        data = self._config.parser_vocabulary.piece(token)
        is_end_token = token in self._config.vocabulary.end_ids
        parsed = self._parser.feed(data)
        if self._guided and not is_end_token:
            self._guided.accept(token, parsed)
        delta = ChoiceDelta(self.index, self.generated == 1, offset=self._content.tell())
        is_last = is_end_token or self.generated >= self.max_tokens
        self._delta_builder.write(delta, parsed, is_last=is_last, natural_end=is_end_token)
        self._content.write(delta.text)
        delta.token = self._delta_builder.chunk_token(
            token, data, self._part_of(parsed), delta.text
        )
        self.reasoning_tokens += delta.token.part == "reasoning"
        if is_last or self._delta_builder.stopped:
            delta.finish_reason = self.finish_reason = self._finish_reason_for(is_end_token)
        return delta

    def abort(self) -> ChoiceDelta:
        self.finish_reason = "abort"
        delta = ChoiceDelta(self.index, self.generated == 0, finish_reason="abort")
        self._delta_builder.write(delta, ParsedDelta(), is_last=True)
        return delta

    def _sample(self, logits: Floats) -> int:
        for processor in self._processors:
            processor.process_logits(logits)
        if self._guided is None:
            return self._sampler.sample(logits)
        forced = self._guided.forced_tokens(self.reasoning_tokens)
        return forced[0] if forced else self._guided.sample(logits, self._sampler.sample)

    def _part_of(self, parsed: ParsedDelta) -> Part:
        if self._parser.state is ParserState.CALLS or (self._guided and self._guided.in_tool_call):
            return "tool_call"
        return "reasoning" if parsed.in_reasoning else "content"

    def _finish_reason_for(self, is_end_token: bool) -> FinishReason:
        if not self._delta_builder.stopped:
            if not is_end_token:
                return "length"
            return "tool_calls" if self._delta_builder.call_count else "stop"
        # `stop` implies that the answer matches its format, which a stop string may prevent.
        if grammar := self._config.format:
            matcher = grammar.matcher_after(self._content.getvalue().encode())
            return "stop" if matcher and matcher.accepting else "length"
        return "stop"
