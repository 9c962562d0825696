"""Splits an answer's bytes into reasoning, content and calls."""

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

_GAP = 4  # Blanks that may follow a reasoning marker or open an answer, and are no part's text.


class ParserState(Enum):
    OPENING = auto()
    """The model may still begin to reason."""
    REASONING = auto()
    ANSWERING = auto()
    """Nothing of the answer has come yet."""
    TEXT = auto()
    CALLS = auto()


class OutputParser(DelimiterScanner):
    """Until the calls begin, a shallow copy is a parser of its own."""

    def __init__(
        self,
        stage: ParserState,
        reasoning: ReasoningSyntax | None = None,
        toolbox: ToolSet | None = None,
        *,
        gap: bool = False,
        verbatim: bool = False,
    ) -> None:
        """`verbatim` text has a format of its own, in which nothing is a cue."""
        self.stage, self.reasoning, self.toolbox = stage, reasoning, toolbox
        self.gap = _GAP if gap else 0
        self.blanks = b"\n"
        self._by_stage = _cues_by_stage(reasoning, toolbox, verbatim)
        self._has_reasoned = False
        self._calls: ToolCallParser | None = None
        self._draft: TentativeCalls | None = None
        if reasoning and toolbox:
            self._after_arguments = toolbox.after_arguments()
            self._close = compile_delimiters(close=_close_of(reasoning))

    def __copy__(self) -> "OutputParser":
        twin = OutputParser.__new__(OutputParser)
        vars(twin).update(vars(self), _draft=copy.copy(self._draft))
        return twin

    @property
    def drafted_calls(self) -> bytes | None:
        """The calls in the reasoning that would be real if the answer ended here."""
        if not (self._draft and self._draft.complete) or self.held.strip():
            return None
        return self._draft.parsed.source.rstrip()

    def allow_blanks(self, blanks: bytes) -> None:
        self.blanks, self.gap = blanks, _GAP

    def feed(self, data: bytes) -> ParsedDelta:
        out = ParsedDelta(reasoned=self.stage is ParserState.REASONING)
        for at in range(len(data)):
            if self._calls:
                self._on_text(data[at:], out)
                break
            if (
                self._draft
                and self.stage is not ParserState.REASONING
                and data[at] not in self.blanks
            ):
                self._drop_draft(out)  # An answer follows the calls and the closing marker.
            if self.stage not in self._by_stage:
                out.content += data[at:]
                break
            if self.gap and data[at] in self.blanks and not self.held:
                self.gap -= 1
                out.reasoned |= self._has_reasoned
            else:
                self.gap = 0
                self.scan(data[at : at + 1], out)
        return out

    def finish(self, out: ParsedDelta, *, whole: bool = False) -> None:
        """An answer that is `whole` has ended by itself."""
        if self._draft and whole and self.drafted_calls:
            out.calls += self._draft.parsed.calls
            self.stage, self.held, self._draft = ParserState.CALLS, b"", None
        DelimiterScanner.finish(self._calls or self, out)
        self._drop_draft(out)

    def _drop_draft(self, out: ParsedDelta) -> None:
        if self._draft:
            out.reasoning += self._draft.parsed.source
        self._draft = None

    def _cues(self) -> Delimiters | None:
        if self._draft and self.stage is ParserState.REASONING:
            return self._close
        return self._by_stage.get(self.stage)

    def _on_text(self, data: bytes, out: ParsedDelta) -> None:
        if self._calls:
            out.source += data
            self._calls.scan(data, out)
        elif self.stage is ParserState.REASONING and self._draft:
            if not self._draft.add(data):
                self._drop_draft(out)
        elif self.stage is ParserState.REASONING:
            out.reasoning += data
        else:
            self._drop_draft(out)
            self.stage = ParserState.TEXT
            out.content += data

    def _on_cue(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        match found.lastgroup:
            case "open":
                self.stage, self.gap, out.reasoned = ParserState.REASONING, _GAP, True
            case "draft":
                assert self.toolbox
                self._draft = TentativeCalls(self.toolbox, found, self._after_arguments)
            case "close":
                if not (self._draft and self._draft.complete):
                    self._drop_draft(out)
                self.stage, self.gap, self._has_reasoned = ParserState.ANSWERING, _GAP, True
            case "answer":
                self.stage = ParserState.TEXT
            case "call":
                assert self.toolbox
                self.stage, out.source = ParserState.CALLS, found[0][:-1]
                self._calls = ToolCallParser(self.toolbox, found, out)


def _close_of(reasoning: ReasoningSyntax) -> str:
    return r"\n{0,2}" + literal(reasoning.close)


def _cues_by_stage(
    reasoning: ReasoningSyntax | None, toolbox: ToolSet | None, verbatim: bool
) -> dict[ParserState, Delimiters]:
    call = toolbox.first_call if toolbox else None
    later: dict[str, str | None] = {
        "call": call if toolbox and not toolbox.syntax.leading else None
    }
    stages: dict[ParserState, dict[str, str | None]] = {ParserState.ANSWERING: {"call": call}}
    if reasoning:
        opens, answer = literal(reasoning.open), literal(reasoning.answer)
        if reasoning.asides:  # Its parts are channels, which come in any order.
            asides = "|".join(map(literal, reasoning.asides))
            later |= {"open": opens, "answer": answer, "aside": asides}
        stages[ParserState.ANSWERING] = ({} if verbatim else later) | {
            "answer": answer,
            "call": call,
        }
        stages[ParserState.OPENING] = stages[ParserState.ANSWERING] | {
            "open": r"[ \n]{0,2}" + opens
        }
        calls_at_once = toolbox and toolbox.syntax.from_reasoning
        stages[ParserState.REASONING] = {
            "close": _close_of(reasoning),
            "call" if calls_at_once else "draft": call,
        }
    if not verbatim and any(later.values()):
        stages[ParserState.TEXT] = later
    return {stage: compile_delimiters(**cues) for stage, cues in stages.items()}
