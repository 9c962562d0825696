"""Guided decoding: restricts the tokens that one choice may sample, and finds forced tokens.

Reasoning and free text are sampled as usual. Once the answer is known to be a response format or a
tool call, one grammar matcher constrains it to the end.
"""

import copy
from collections.abc import Callable
from itertools import count

import numpy as np
from numpy.typing import NDArray

from stoker_engine.grammar.compiler import CompiledGrammar
from stoker_engine.grammar.matcher import GrammarMatcher, grammar_error
from stoker_engine.output.config import OutputConfig
from stoker_engine.output.sampler import Floats
from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.scanner import ParsedDelta


class GuidedDecoder:
    """Enforces one choice's grammars, banned strings and reasoning budget."""

    def __init__(self, config: OutputConfig, parser: OutputParser) -> None:
        self._config, self._parser = config, parser
        self._matcher = self._start_matcher(config.format, b"") if _is_text(parser) else None
        self._longest_banned = max(map(len, config.banned_texts), default=0)
        self._recent = b""
        """The last bytes of the answer, to detect a banned string that spans several tokens."""

    @property
    def in_tool_call(self) -> bool:
        """Whether a tool call has started. The matcher can know this before the parser does."""
        return self._matcher is not None and not _is_text(self._parser)

    def forced_tokens(self, reasoning_tokens: int) -> list[int]:
        """Return the tokens that the grammar or an exhausted reasoning budget forces next."""
        parser, matcher = self._parser, self._matcher
        if matcher:
            end_ids = self._config.vocabulary.end_ids
            return [min(end_ids)] if matcher.finished else matcher.forced_tokens()
        budget = self._config.max_reasoning_tokens
        exhausted = budget is not None and reasoning_tokens >= budget
        if exhausted and parser.state is ParserState.REASONING:
            assert parser.reasoning
            close, held = parser.reasoning.close, parser.held.lstrip(b"\n")
            return self._next_marker_token(close, held) or self._next_marker_token(close, b"")
        return []

    def sample(self, logits: Floats, draw: Callable[[Floats, int], int]) -> int:
        """Sample an allowed token. Until a matcher is active, this uses rejection sampling."""
        config = self._config
        if self._matcher:
            logits[~self._matcher.allowed_mask()] = -np.inf
            return draw(logits, 0)
        if config.requires_grammar and self._parser.state is not ParserState.REASONING:
            if self._is_valid_after_whitespace(token := draw(logits.copy(), 0)):
                return token
            logits[~self._opening_mask()] = -np.inf
        elif config.requires_grammar and not self._parser.tentative_calls:
            logits[list(config.vocabulary.end_ids)] = -np.inf
        for attempt in count(int(config.requires_grammar)):
            if self._is_allowed(token := draw(logits.copy(), attempt)):
                break
            logits[token] = -np.inf
            if logits.max() == -np.inf:
                raise grammar_error("it is too complex, or allows no token here")
        return token

    def accept(self, token: int, parsed: ParsedDelta) -> None:
        """Advance past a token that the parser has just read."""
        if self._matcher:
            accepted = self._matcher.accept(token)
        else:
            grammar, text = self._active_grammar(self._parser, parsed)
            self._matcher = (
                self._start_matcher(grammar, text) if grammar else self._early_call_matcher(token)
            )
            accepted = grammar is None or self._matcher is not None
        if not accepted:
            raise grammar_error(f"it is too complex, or does not allow the token {token}")
        if self._longest_banned:
            self._recent = self._recent_with(token)[1 - self._longest_banned :]

    def _start_matcher(self, grammar: CompiledGrammar | None, text: bytes) -> GrammarMatcher | None:
        return grammar.matcher_after(text, self._config.choices) if grammar else None

    def _recent_with(self, token: int) -> bytes:
        return self._recent + self._config.vocabulary.piece(token, special=True)

    def _is_allowed(self, token: int) -> bool:
        """Check what no mask covers, such as one token that starts a call and also violates it."""
        config = self._config
        for banned in config.banned_texts:
            if banned in self._recent_with(token)[max(len(self._recent) + 1 - len(banned), 0) :]:
                return False
        if token in config.vocabulary.end_ids and (tentative := self._parser.tentative_calls):
            # These calls were unconstrained. If they are invalid, the model may not stop here.
            matcher = self._start_matcher(config.calls, tentative)
            return matcher is not None and matcher.accepting
        trial = copy.copy(self._parser)
        grammar, text = self._active_grammar(
            trial, trial.feed(config.parser_vocabulary.piece(token))
        )
        return grammar is None or grammar.matcher_after(text) is not None

    def _is_valid_after_whitespace(self, token: int) -> bool:
        """Whether a token starts the grammar once its leading whitespace is dropped.

        An example is SentencePiece's " yes", which the format's own mask would not allow.
        """
        data, parser = self._config.parser_vocabulary.piece(token), self._parser
        if not (parser.whitespace_budget and data and data[0] in parser.whitespace):
            return False
        trial = copy.copy(parser)
        grammar, text = self._active_grammar(trial, trial.feed(data))
        needs_prefix = parser.reasoning and parser.reasoning.answer_prefix
        return bool(grammar and not needs_prefix and grammar.matcher_after(text))

    def _active_grammar(
        self, parser: OutputParser, parsed: ParsedDelta
    ) -> tuple[CompiledGrammar | None, bytes]:
        """Return the grammar that now applies, if any, and the text that it must first consume."""
        if parser.state is ParserState.CALLS:
            return self._config.calls, parsed.source
        if _is_text(parser):
            return (
                self._config.calls if self._config.must_call else self._config.format,
                parsed.content,
            )
        return None, b""

    def _early_call_matcher(self, token: int) -> GrammarMatcher | None:
        """Start the call grammar before the parser has recognised a call, if a call is certain.

        It is certain if a call is required, or if the model starts a line with its special token
        for calls.
        """
        config, held, reasoning = self._config, self._parser.held, self._parser.reasoning
        starts_a_line = not _is_text(self._parser) or b"\n" in held
        is_call_token = starts_a_line and token in config.vocabulary.special_ids
        if not (self._parser.tool_set and held):
            return None
        # Some syntaxes start with a special token that ordinary answers contain too.
        is_call_token &= any(t.encode() in held for t in self._parser.tool_set.syntax.triggers)
        if not (config.must_call or is_call_token):
            return None
        if (
            self._parser.state is ParserState.REASONING
            and not self._parser.tool_set.syntax.allowed_in_reasoning
        ):
            return None
        if reasoning and any(each.encode().startswith(held.lstrip()) for each in reasoning.markers):
            return None
        return self._start_matcher(config.calls, held)

    def _opening_mask(self) -> NDArray[np.bool_]:
        """Return the mask of tokens that can start the reasoning, the format or a tool call."""
        config, parser, reasoning = self._config, self._parser, self._parser.reasoning
        grammars, tokens = [config.calls], []
        if reasoning and parser.state is ParserState.OPENING:
            tokens += self._next_marker_token(reasoning.open, parser.held)
        if reasoning and reasoning.answer_prefix and not config.must_call:
            tokens += self._next_marker_token(reasoning.answer_prefix, parser.held)
        elif not config.must_call:
            grammars.append(config.format)
        newlines = parser.whitespace_budget if reasoning and b"\n" in parser.whitespace else 0
        tokens += [config.parser_vocabulary.encode(b"\n" * n)[0] for n in (1, 2) if n <= newlines]
        tokens += config.vocabulary.end_ids if parser.tentative_calls else ()
        allowed = np.zeros(config.vocabulary.size, np.bool_)
        allowed[tokens] = True
        for grammar in grammars:
            if matcher := self._start_matcher(grammar, parser.held):
                allowed |= matcher.allowed_mask()
        return allowed

    def _next_marker_token(self, marker: str, prefix: bytes) -> list[int]:
        """Return the token of `marker` that follows `prefix`, or [] if `prefix` does not match."""
        if not marker.encode().startswith(prefix):
            return []
        return self._config.parser_vocabulary.encode(marker.encode()[len(prefix) :])[:1]


def _is_text(parser: OutputParser) -> bool:
    return parser.state is ParserState.TEXT
