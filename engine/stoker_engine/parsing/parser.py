"""Splits an answer's bytes into reasoning, content and calls."""

import copy
from enum import Enum, auto

from stoker_engine.parsing.calls import CallReader
from stoker_engine.parsing.draft import DraftCalls
from stoker_engine.parsing.families import ReasoningSyntax
from stoker_engine.parsing.notation import literal
from stoker_engine.parsing.scanner import Cues, Found, Parsed, Scanner, compile_cues
from stoker_engine.parsing.toolbox import Toolbox

_GAP = 4  # Blanks that may follow a reasoning marker or open an answer, and are no part's text.


class Stage(Enum):
    OPENING = auto()
    """The model may still begin to reason."""
    REASONING = auto()
    ANSWERING = auto()
    """Nothing of the answer has come yet."""
    TEXT = auto()
    CALLS = auto()


class Parser(Scanner):
    """Until the calls begin, a shallow copy is a parser of its own."""

    def __init__(
        self,
        stage: Stage,
        reasoning: ReasoningSyntax | None = None,
        toolbox: Toolbox | None = None,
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
        self._calls: CallReader | None = None
        self._draft: DraftCalls | None = None
        if reasoning and toolbox:
            self._after_arguments = toolbox.after_arguments()
            self._close = compile_cues(close=_close_of(reasoning))

    def __copy__(self) -> "Parser":
        twin = Parser.__new__(Parser)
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

    def feed(self, data: bytes) -> Parsed:
        out = Parsed(reasoned=self.stage is Stage.REASONING)
        for at in range(len(data)):
            if self._calls:
                self._on_text(data[at:], out)
                break
            if self._draft and self.stage is not Stage.REASONING and data[at] not in self.blanks:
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

    def finish(self, out: Parsed, *, whole: bool = False) -> None:
        """An answer that is `whole` has ended by itself."""
        if self._draft and whole and self.drafted_calls:
            out.calls += self._draft.parsed.calls
            self.stage, self.held, self._draft = Stage.CALLS, b"", None
        Scanner.finish(self._calls or self, out)
        self._drop_draft(out)

    def _drop_draft(self, out: Parsed) -> None:
        if self._draft:
            out.reasoning += self._draft.parsed.source
        self._draft = None

    def _cues(self) -> Cues | None:
        if self._draft and self.stage is Stage.REASONING:
            return self._close
        return self._by_stage.get(self.stage)

    def _on_text(self, data: bytes, out: Parsed) -> None:
        if self._calls:
            out.source += data
            self._calls.scan(data, out)
        elif self.stage is Stage.REASONING and self._draft:
            if not self._draft.add(data):
                self._drop_draft(out)
        elif self.stage is Stage.REASONING:
            out.reasoning += data
        else:
            self._drop_draft(out)
            self.stage = Stage.TEXT
            out.content += data

    def _on_cue(self, found: Found, out: Parsed) -> None:
        match found.lastgroup:
            case "open":
                self.stage, self.gap, out.reasoned = Stage.REASONING, _GAP, True
            case "draft":
                assert self.toolbox
                self._draft = DraftCalls(self.toolbox, found, self._after_arguments)
            case "close":
                if not (self._draft and self._draft.complete):
                    self._drop_draft(out)
                self.stage, self.gap, self._has_reasoned = Stage.ANSWERING, _GAP, True
            case "answer":
                self.stage = Stage.TEXT
            case "call":
                assert self.toolbox
                self.stage, out.source = Stage.CALLS, found[0][:-1]
                self._calls = CallReader(self.toolbox, found, out)


def _close_of(reasoning: ReasoningSyntax) -> str:
    return r"\n{0,2}" + literal(reasoning.close)


def _cues_by_stage(
    reasoning: ReasoningSyntax | None, toolbox: Toolbox | None, verbatim: bool
) -> dict[Stage, Cues]:
    call = toolbox.first_call if toolbox else None
    later: dict[str, str | None] = {
        "call": call if toolbox and not toolbox.syntax.leading else None
    }
    stages: dict[Stage, dict[str, str | None]] = {Stage.ANSWERING: {"call": call}}
    if reasoning:
        opens, answer = literal(reasoning.open), literal(reasoning.answer)
        if reasoning.asides:  # Its parts are channels, which come in any order.
            asides = "|".join(map(literal, reasoning.asides))
            later |= {"open": opens, "answer": answer, "aside": asides}
        stages[Stage.ANSWERING] = ({} if verbatim else later) | {"answer": answer, "call": call}
        stages[Stage.OPENING] = stages[Stage.ANSWERING] | {"open": r"[ \n]{0,2}" + opens}
        calls_at_once = toolbox and toolbox.syntax.from_reasoning
        stages[Stage.REASONING] = {
            "close": _close_of(reasoning),
            "call" if calls_at_once else "draft": call,
        }
    if not verbatim and any(later.values()):
        stages[Stage.TEXT] = later
    return {stage: compile_cues(**cues) for stage, cues in stages.items()}
