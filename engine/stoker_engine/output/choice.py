"""One of a generation's answers. All its state follows from the tokens that it has accepted."""

import copy
import io

from stoker_engine.output.config import OutputConfig
from stoker_engine.output.detokenizer import DeltaBuilder
from stoker_engine.output.guided_decoding import GuidedDecoder
from stoker_engine.output.logprobs import log_softmax, report
from stoker_engine.output.sampler import Floats, Sampler
from stoker_engine.parsing.output_parser import ParserState
from stoker_engine.parsing.scanner import ParsedDelta
from stoker_protocol.chunks import ChoiceDelta
from stoker_protocol.completions import FinishReason, Part
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.requests import Body

# How many forced tokens one choice, and all of a generation's choices, take in one step.
_MOST_FORCED = 64
_MOST_FORCED_IN_ALL = 512


class Choice:
    def __init__(
        self,
        index: int,
        body: Body,
        seed: int,
        prompt: list[int],
        room: int,
        rules: OutputConfig,
        processors: list[LogitProcessor],
    ) -> None:
        self._sampler = Sampler(body, seed, index, prompt, rules.bias)
        self._rules = rules
        self._processors = processors
        self._parser = copy.copy(rules.parser)
        self._parts = DeltaBuilder(self._parser, body.stop_strings)
        self._guide = GuidedDecoder(rules, self._parser) if rules.need_a_guide else None
        self._most_forced = min(max(_MOST_FORCED_IN_ALL // rules.choices, 1), _MOST_FORCED)
        self._alternatives = body.alternatives
        self._content = io.StringIO(newline="")
        self.limit = min(body.max_completion_tokens or body.max_tokens or room, room)
        self.index = index
        self.generated = 0
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None

    def advance(self, logits: Floats) -> ChoiceDelta:
        if self._alternatives is None:
            return self.accept(self._pick(logits))
        logprobs = log_softmax(logits)
        piece = self.accept(token := self._pick(logits))
        piece.logprob = report(logprobs, token, self._alternatives, self._rules.vocabulary)
        return piece

    def fast_forward(self) -> list[ChoiceDelta]:
        """Take the tokens that are forced, unless their logprobs are wanted."""
        pieces: list[ChoiceDelta] = []
        forced: list[int] = []
        while self._guide and self._alternatives is None and not self.finish_reason:
            if len(pieces) == self._most_forced:
                break
            if not (forced := forced or self._guide.forced(self.reasoning_tokens)):
                break
            pieces.append(self.accept(forced.pop(0)))
        return pieces

    def accept(self, token: int) -> ChoiceDelta:
        """Take a token, whether it was just sampled, is forced or is being replayed."""
        self._sampler.accept(token)
        for processor in self._processors:
            processor.process_sampled_token(token)
        self.generated += 1
        data, ends = self._rules.alphabet.shown(token), token in self._rules.vocabulary.end_ids
        parsed = self._parser.feed(data)
        if self._guide and not ends:
            self._guide.accept(token, parsed)
        piece = ChoiceDelta(self.index, self.generated == 1, offset=self._content.tell())
        ending = ends or self.generated >= self.limit
        self._parts.write(piece, parsed, ending=ending, whole=ends)
        self._content.write(piece.text)
        piece.token = self._parts.label(token, data, self._part_of(parsed), piece.text)
        self.reasoning_tokens += piece.token.part == "reasoning"
        if ending or self._parts.stopped:
            piece.finish_reason = self.finish_reason = self._why_it_ended(ends)
        return piece

    def abort(self) -> ChoiceDelta:
        self.finish_reason = "abort"
        piece = ChoiceDelta(self.index, self.generated == 0, finish_reason="abort")
        self._parts.write(piece, ParsedDelta(), ending=True)
        return piece

    def _pick(self, logits: Floats) -> int:
        for processor in self._processors:
            processor.process_logits(logits)
        if self._guide is None:
            return self._sampler.sample(logits)
        forced = self._guide.forced(self.reasoning_tokens)
        return forced[0] if forced else self._guide.pick(logits, self._sampler.sample)

    def _part_of(self, parsed: ParsedDelta) -> Part:
        if self._parser.stage is ParserState.CALLS or (self._guide and self._guide.calling):
            return "tool_call"
        return "reasoning" if parsed.reasoned else "content"

    def _why_it_ended(self, by_itself: bool) -> FinishReason:
        if not self._parts.stopped:
            return ("tool_calls" if self._parts.calls else "stop") if by_itself else "length"
        # `stop` promises that the answer has its format, which a stop string may have cut short.
        if grammar := self._rules.format:
            matcher = grammar.after(self._content.getvalue().encode())
            return "stop" if matcher and matcher.accepting else "length"
        return "stop"
