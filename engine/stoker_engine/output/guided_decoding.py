"""Keeps one choice within its rules: which tokens it may sample, and which it need not.

Reasoning and free text are sampled as usual. Once it is settled that the answer is a format or a
call, one matcher takes over to the end.
"""

import copy
from collections.abc import Callable
from itertools import count

import numpy as np
from numpy.typing import NDArray

from stoker_engine.grammar.compiler import CompiledGrammar
from stoker_engine.grammar.matcher import GrammarMatcher, stuck
from stoker_engine.output.config import OutputConfig
from stoker_engine.output.sampler import Floats
from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.scanner import ParsedDelta


class GuidedDecoder:
    def __init__(self, rules: OutputConfig, parser: OutputParser) -> None:
        self._rules, self._parser = rules, parser
        self._matcher = self._start(rules.format, b"") if _is_text(parser) else None
        self._longest_banned = max(map(len, rules.banned_texts), default=0)
        self._recent = b""
        """The last bytes of the answer, too few to hold a banned text."""

    @property
    def calling(self) -> bool:
        """Whether a call has begun, which this may know before the parser does."""
        return self._matcher is not None and not _is_text(self._parser)

    def forced(self, reasoning_tokens: int) -> list[int]:
        """Tokens that are certain to come next."""
        parser, matcher = self._parser, self._matcher
        if matcher:
            return [min(self._rules.vocabulary.end_ids)] if matcher.finished else matcher.forced()
        most = self._rules.max_reasoning_tokens
        if parser.stage is ParserState.REASONING and most is not None and reasoning_tokens >= most:
            assert parser.reasoning
            close = parser.reasoning.close
            return self._towards(close, parser.held.lstrip(b"\n")) or self._towards(close, b"")
        return []

    def pick(self, logits: Floats, sample: Callable[[Floats, int], int]) -> int:
        rules = self._rules
        if self._matcher:
            logits[~self._matcher.allowed()] = -np.inf
            return sample(logits, 0)
        if rules.strict and self._parser.stage is not ParserState.REASONING:
            if self._opens_after_a_blank(token := sample(logits.copy(), 0)):
                return token
            logits[~self._openings()] = -np.inf
        elif rules.strict and not self._parser.drafted_calls:
            logits[list(rules.vocabulary.end_ids)] = -np.inf
        for attempt in count(int(rules.strict)):
            if self._may_follow(token := sample(logits.copy(), attempt)):
                break
            logits[token] = -np.inf
            if logits.max() == -np.inf:
                raise stuck("it is too complex, or allows no token here")
        return token

    def accept(self, token: int, parsed: ParsedDelta) -> None:
        """Follow a token that the parser has just read."""
        if self._matcher:
            fits = self._matcher.accept(token)
        else:
            grammar, text = self._settled(self._parser, parsed)
            self._matcher = self._start(grammar, text) if grammar else self._certain_call(token)
            fits = grammar is None or self._matcher is not None
        if not fits:
            raise stuck(f"it is too complex, or does not allow the token {token}")
        if self._longest_banned:
            self._recent = self._recent_with(token)[1 - self._longest_banned :]

    def _start(self, grammar: CompiledGrammar | None, text: bytes) -> GrammarMatcher | None:
        return grammar.after(text, self._rules.choices) if grammar else None

    def _recent_with(self, token: int) -> bytes:
        return self._recent + self._rules.vocabulary.piece(token, special=True)

    def _may_follow(self, token: int) -> bool:
        """Check what no mask foresees, such as a token that both begins a call and breaks it."""
        rules = self._rules
        for banned in rules.banned_texts:
            if banned in self._recent_with(token)[max(len(self._recent) + 1 - len(banned), 0) :]:
                return False
        if token in rules.vocabulary.end_ids and (drafted := self._parser.drafted_calls):
            # No grammar held these. If they do not fit, the model must go on and call again.
            matcher = self._start(rules.calls, drafted)
            return matcher is not None and matcher.accepting
        trial = copy.copy(self._parser)
        grammar, text = self._settled(trial, trial.feed(rules.alphabet.shown(token)))
        return grammar is None or grammar.after(text) is not None

    def _opens_after_a_blank(self, token: int) -> bool:
        """Such as SentencePiece's " yes", which the format's own mask would not allow."""
        data, parser = self._rules.alphabet.shown(token), self._parser
        if not (parser.gap and data and data[0] in parser.blanks):
            return False
        trial = copy.copy(parser)
        grammar, text = self._settled(trial, trial.feed(data))
        needs_lead_in = parser.reasoning and parser.reasoning.answer
        return bool(grammar and not needs_lead_in and grammar.after(text))

    def _settled(
        self, parser: OutputParser, parsed: ParsedDelta
    ) -> tuple[CompiledGrammar | None, bytes]:
        """The grammar that has just come to apply, with the text that it has to catch up on."""
        if parser.stage is ParserState.CALLS:
            return self._rules.calls, parsed.source
        if _is_text(parser):
            return (
                self._rules.calls if self._rules.must_call else self._rules.format,
                parsed.content,
            )
        return None, b""

    def _certain_call(self, token: int) -> GrammarMatcher | None:
        """A model that starts a line with its own token for a call means one, whatever follows."""
        rules, held, reasoning = self._rules, self._parser.held, self._parser.reasoning
        starts_a_line = not _is_text(self._parser) or b"\n" in held
        signals = starts_a_line and token in rules.vocabulary.special_ids
        if not (self._parser.toolbox and held and (rules.must_call or signals)):
            return None
        if (
            self._parser.stage is ParserState.REASONING
            and not self._parser.toolbox.syntax.from_reasoning
        ):
            return None
        if reasoning and any(each.encode().startswith(held.lstrip()) for each in reasoning.markers):
            return None
        return self._start(rules.calls, held)

    def _openings(self) -> NDArray[np.bool_]:
        """The tokens that lead towards reasoning, the format or a call."""
        rules, parser, reasoning = self._rules, self._parser, self._parser.reasoning
        grammars, tokens = [rules.calls], []
        if reasoning and parser.stage is ParserState.OPENING:
            tokens += self._towards(reasoning.open, parser.held)
        if reasoning and reasoning.answer and not rules.must_call:
            tokens += self._towards(reasoning.answer, parser.held)
        elif not rules.must_call:
            grammars.append(rules.format)
        gap = parser.gap if reasoning and b"\n" in parser.blanks else 0
        tokens += [rules.alphabet.encode(b"\n" * n)[0] for n in (1, 2) if n <= gap]
        tokens += rules.vocabulary.end_ids if parser.drafted_calls else ()
        allowed = np.zeros(rules.vocabulary.size, np.bool_)
        allowed[tokens] = True
        for grammar in grammars:
            if matcher := self._start(grammar, parser.held):
                allowed |= matcher.allowed()
        return allowed

    def _towards(self, marker: str, begun: bytes) -> list[int]:
        """The next token of a marker, if that is what has been begun."""
        if not marker.encode().startswith(begun):
            return []
        return self._rules.alphabet.encode(marker.encode()[len(begun) :])[:1]


def _is_text(parser: OutputParser) -> bool:
    return parser.stage is ParserState.TEXT
