"""From tokens to the text of each part: content, reasoning, and the arguments of calls."""

from collections.abc import Sequence

from stoker_engine.output.text import TextStream
from stoker_engine.parsing.parser import Parser
from stoker_engine.parsing.scanner import Parsed
from stoker_protocol.chunks import CallDelta, ChoiceDelta
from stoker_protocol.completions import ChunkToken, Part


class Parts:
    def __init__(self, parser: Parser, stop_strings: Sequence[str]) -> None:
        self._parser = parser
        self._content = TextStream(stop_strings)
        self._reasoning, self._arguments, self._own = (TextStream(()) for _ in range(3))
        self._withheld = b""
        self.calls = 0

    @property
    def stopped(self) -> bool:
        """Whether the content has come to a stop string."""
        return self._content.stopped

    def write(
        self, piece: ChoiceDelta, parsed: Parsed, *, ending: bool, whole: bool = False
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
