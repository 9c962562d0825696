"""Splits an answer's bytes into reasoning, content and tool calls."""

import copy
from enum import Enum, auto

from stoker_engine.parsing.scanner import (
    DelimiterMatch,
    Delimiters,
    DelimiterScanner,
    ParsedDelta,
    compile_delimiters,
)
from stoker_engine.parsing.syntax import ReasoningSyntax, literal
from stoker_engine.parsing.tool_parser import TentativeCalls, ToolCallParser, ToolSet

# How many whitespace bytes may be dropped after a reasoning marker or at the start of an answer.
_MAX_SKIPPED_WHITESPACE = 4


class ParserState(Enum):
    """The part of the answer that the parser is in."""

    OPENING = auto()
    """Nothing has been written yet, and the model may still open a reasoning block."""
    REASONING = auto()
    ANSWERING = auto()
    """Any reasoning is over, and the content has not started."""
    TEXT = auto()
    CALLS = auto()


class OutputParser(DelimiterScanner):
    """The streaming parser of one answer.

    Until tool calls begin, `copy.copy` gives an independent parser.
    """

    def __init__(
        self,
        state: ParserState,
        reasoning: ReasoningSyntax | None = None,
        tool_set: ToolSet | None = None,
        *,
        skip_whitespace: bool = False,
        verbatim: bool = False,
    ) -> None:
        """`verbatim` says that the content has a `response_format`, so markers in it are text."""
        self.state, self.reasoning, self.tool_set = state, reasoning, tool_set
        self.whitespace_budget = _MAX_SKIPPED_WHITESPACE if skip_whitespace else 0
        self.whitespace = b"\n"
        """The bytes that are dropped while `whitespace_budget` lasts."""
        self._delimiters_by_state = _build_delimiters(reasoning, tool_set, verbatim)
        self._has_reasoned = False
        self._call_parser: ToolCallParser | None = None
        self._tentative: TentativeCalls | None = None
        if reasoning and tool_set:
            self._after_arguments = tool_set.after_arguments()
            self._close_delimiter = compile_delimiters(close=_close_pattern(reasoning))

    def __copy__(self) -> "OutputParser":
        clone = OutputParser.__new__(OutputParser)
        vars(clone).update(vars(self), _tentative=copy.copy(self._tentative))
        return clone

    @property
    def tentative_calls(self) -> bytes | None:
        """The text of the calls in the reasoning that would count if the answer ended here."""
        if not (self._tentative and self._tentative.complete) or self.held.strip():
            return None
        return self._tentative.parsed.source.rstrip()

    def skip_whitespace(self, whitespace: bytes) -> None:
        """Drop a few of these bytes if the answer starts with them."""
        self.whitespace, self.whitespace_budget = whitespace, _MAX_SKIPPED_WHITESPACE

    def feed(self, data: bytes) -> ParsedDelta:
        out = ParsedDelta(in_reasoning=self.state is ParserState.REASONING)
        for at in range(len(data)):
            if self._call_parser:
                self._on_text(data[at:], out)
                break
            if (
                self._tentative
                and self.state is not ParserState.REASONING
                and data[at] not in self.whitespace
            ):
                self._discard_tentative(out)  # Content follows, so the calls were only reasoning.
            if self.state not in self._delimiters_by_state:
                out.content += data[at:]
                break
            if self.whitespace_budget and data[at] in self.whitespace and not self.held:
                self.whitespace_budget -= 1
                out.in_reasoning |= self._has_reasoned
            else:
                self.whitespace_budget = 0
                self.scan(data[at : at + 1], out)
        return out

    def finish(self, out: ParsedDelta, *, natural_end: bool = False) -> None:
        """Flush what is held back. `natural_end` means that the model wrote an end token."""
        if self._tentative and natural_end and self.tentative_calls:
            out.calls += self._tentative.parsed.calls
            self.state, self.held, self._tentative = ParserState.CALLS, b"", None
        DelimiterScanner.finish(self._call_parser or self, out)
        self._discard_tentative(out)

    def _discard_tentative(self, out: ParsedDelta) -> None:
        if self._tentative:
            out.reasoning += self._tentative.parsed.source
        self._tentative = None

    def _delimiters(self) -> Delimiters | None:
        if self._tentative and self.state is ParserState.REASONING:
            return self._close_delimiter
        return self._delimiters_by_state.get(self.state)

    def _on_text(self, data: bytes, out: ParsedDelta) -> None:
        if self._call_parser:
            out.source += data
            self._call_parser.scan(data, out)
        elif self.state is ParserState.REASONING and self._tentative:
            if not self._tentative.add(data):
                self._discard_tentative(out)
        elif self.state is ParserState.REASONING:
            out.reasoning += data
        else:
            self._discard_tentative(out)
            self.state = ParserState.TEXT
            out.content += data

    def _on_delimiter(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        match found.lastgroup:
            case "open":
                self.state, out.in_reasoning = ParserState.REASONING, True
                self.whitespace_budget = _MAX_SKIPPED_WHITESPACE
            case "tentative":
                assert self.tool_set
                self._tentative = TentativeCalls(self.tool_set, found, self._after_arguments)
            case "close":
                if not (self._tentative and self._tentative.complete):
                    self._discard_tentative(out)
                self.state, self._has_reasoned = ParserState.ANSWERING, True
                self.whitespace_budget = _MAX_SKIPPED_WHITESPACE
            case "answer":
                self.state = ParserState.TEXT
            case "call":
                assert self.tool_set
                self.state, out.source = ParserState.CALLS, found[0][:-1]
                self._call_parser = ToolCallParser(self.tool_set, found, out)


def initial_state(reasoning: ReasoningSyntax | None, prompt_ending: str) -> ParserState:
    """Return the parser's first state, given that a template may open or close the reasoning."""
    if reasoning and prompt_ending.rstrip().endswith(reasoning.open):
        return ParserState.REASONING
    # With channels, every prompt ends in the closing marker, and the model may still reason.
    closed = (
        reasoning
        and not reasoning.ignored_markers
        and prompt_ending.rstrip().endswith(reasoning.close)
    )
    return ParserState.OPENING if reasoning and not closed else ParserState.ANSWERING


def _close_pattern(reasoning: ReasoningSyntax) -> str:
    return r"\n{0,2}" + literal(reasoning.close)


def _build_delimiters(
    reasoning: ReasoningSyntax | None, tool_set: ToolSet | None, verbatim: bool
) -> dict[ParserState, Delimiters]:
    """Return the delimiters to look for in each state. In a state that has none, all is text."""
    call = tool_set.first_call if tool_set else None
    in_text: dict[str, str | None] = {
        "call": call if tool_set and not tool_set.syntax.only_at_start else None
    }
    states: dict[ParserState, dict[str, str | None]] = {ParserState.ANSWERING: {"call": call}}
    if reasoning:
        open_marker = literal(reasoning.open)
        answer = reasoning.answer_prefix and f" ?{literal(reasoning.answer_prefix)}"
        if reasoning.ignored_markers:  # The parts are channels, which come in any order.
            ignored_markers = "|".join(map(literal, reasoning.ignored_markers))
            in_text |= {"open": open_marker, "answer": answer, "ignored": ignored_markers}
        states[ParserState.ANSWERING] = ({} if verbatim else in_text) | {
            "answer": answer,
            "call": call,
        }
        states[ParserState.OPENING] = states[ParserState.ANSWERING] | {
            "open": r"[ \n]{0,2}" + open_marker
        }
        calls_are_final = tool_set and tool_set.syntax.allowed_in_reasoning
        states[ParserState.REASONING] = {
            "close": _close_pattern(reasoning),
            "call" if calls_are_final else "tentative": call,
        }
    if not verbatim and any(in_text.values()):
        states[ParserState.TEXT] = in_text
    return {state: compile_delimiters(**patterns) for state, patterns in states.items()}
