"""From tokens' bytes to text: whole characters only, and nothing of a stop string.

From tokens to the text of each part: content, reasoning, and the arguments of calls.
"""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from stoker_engine.parsing.output_parser import OutputParser
from stoker_engine.parsing.scanner import ParsedDelta
from stoker_protocol.chunks import CallDelta, ChoiceDelta
from stoker_protocol.completions import ChunkToken, Part


class IncrementalDetokenizer:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = sorted(stop_strings)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """Return the text that is now safe to show. After the `last` bytes, none will follow."""
        new = self._decoder.decode(data, final=last)
        if not (new and self._stop_strings):
            return new
        held, text = len(self._held), self._held + new
        # No stop string is in what was held, so one can only end in the new text.
        starts = (text.find(stop, max(held + 1 - len(stop), 0)) for stop in self._stop_strings)
        if found := [at for at in starts if at >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop_string(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop_string(self, text: str) -> bool:
        at = bisect_left(self._stop_strings, text)
        return at < len(self._stop_strings) and self._stop_strings[at].startswith(text)

    def release(self) -> str:
        """Return what was held for a stop string. Half a character is left out."""
        held, self._held = self._held, ""
        return held


class DeltaBuilder:
    def __init__(self, parser: OutputParser, stop_strings: Sequence[str]) -> None:
        self._parser = parser
        self._content = IncrementalDetokenizer(stop_strings)
        self._reasoning, self._arguments, self._own = (IncrementalDetokenizer(()) for _ in range(3))
        self._withheld = b""
        self.calls = 0

    @property
    def stopped(self) -> bool:
        """Whether the content has come to a stop string."""
        return self._content.stopped

    def write(
        self, piece: ChoiceDelta, parsed: ParsedDelta, *, ending: bool, whole: bool = False
    ) -> None:
        """An ending that is not `whole` cuts the answer off, and leaves out half a character."""
        if ending:
            self._parser.finish(parsed, whole=whole)
        piece.text = self._content.feed(parsed.content, last=whole)
        if ending:
            piece.text += self._content.release()
        if parsed.reasoning or whole:
            piece.reasoning = self._reasoning.feed(parsed.reasoning, last=whole)
        if parsed.calls and not self.stopped:
            piece.calls = [self._call(name, arguments) for name, arguments in parsed.calls]

    def label(self, token: int, data: bytes, part: Part, content: str) -> ChunkToken:
        """A token that adds no content shows its own text, so that a marker can be seen."""
        if content or part == "content":
            self._withheld = self._parser.held
            return ChunkToken(token, content)
        data, self._withheld = self._withheld.lstrip() + data, b""
        return ChunkToken(token, self._own.feed(data), part)

    def _call(self, name: str | None, arguments: bytes) -> CallDelta:
        self.calls += name is not None
        return CallDelta(self.calls - 1, name, self._arguments.feed(arguments))
