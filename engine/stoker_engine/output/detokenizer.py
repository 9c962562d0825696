"""Turns tokens' bytes into the text of deltas: content, reasoning and tool call arguments."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from stoker_engine.parsing.output_parser import OutputParser
from stoker_engine.parsing.scanner import ParsedDelta
from stoker_protocol.chunks import CallDelta, ChoiceDelta
from stoker_protocol.completions import ChunkToken, Part


class IncrementalDetokenizer:
    """Decodes bytes to text, holding back partial characters and possible stop strings."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = sorted(stop_strings)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.matched_stop: str | None = None

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """Return the text that is now safe to send. `last` means that no more bytes will follow."""
        new = self._decoder.decode(data, final=last)
        if not (new and self._stop_strings):
            return new
        held, text = len(self._held), self._held + new
        # The held text contains no complete stop string, so a match must end in the new text.
        matches = ((text.find(s, max(held + 1 - len(s), 0)), s) for s in self._stop_strings)
        if found := [(at, stop) for at, stop in matches if at >= 0]:
            (start, self.matched_stop), self._held = min(found), ""
            return text[:start]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop_string(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop_string(self, text: str) -> bool:
        at = bisect_left(self._stop_strings, text)
        return at < len(self._stop_strings) and self._stop_strings[at].startswith(text)

    def release(self) -> str:
        """Return the text held as a possible stop string, without any partial character."""
        held, self._held = self._held, ""
        return held


class DeltaBuilder:
    """Fills one choice's deltas with the text that its parser produces."""

    def __init__(self, parser: OutputParser, stop_strings: Sequence[str]) -> None:
        self._parser = parser
        self._content = IncrementalDetokenizer(stop_strings)
        self._reasoning, self._arguments, self._token_text = (
            IncrementalDetokenizer(()) for _ in range(3)
        )
        self._withheld = b""
        self.call_count = 0

    @property
    def stopped(self) -> bool:
        """Whether the content has reached a stop string."""
        return self._content.matched_stop is not None

    def write(
        self, delta: ChoiceDelta, parsed: ParsedDelta, *, is_last: bool, natural_end: bool = False
    ) -> None:
        """Fill in a delta. A truncated answer (no `natural_end`) drops any partial character."""
        if is_last:
            self._parser.finish(parsed, natural_end=natural_end)
        delta.text = self._content.feed(parsed.content, last=natural_end)
        delta.matched_stop = self._content.matched_stop
        if is_last:
            delta.text += self._content.release()
        if parsed.reasoning or natural_end:
            delta.reasoning = self._reasoning.feed(parsed.reasoning, last=natural_end)
        if parsed.calls and not self.stopped:
            delta.calls = [self._call_delta(name, arguments) for name, arguments in parsed.calls]

    def chunk_token(self, token: int, data: bytes, part: Part, content: str) -> ChunkToken:
        """Describe a token. One outside the content gets its own text, so markers are visible."""
        if content or part == "content":
            self._withheld = self._parser.held
            return ChunkToken(token, content)
        data, self._withheld = self._withheld.lstrip() + data, b""
        return ChunkToken(token, self._token_text.feed(data), part)

    def _call_delta(self, name: str | None, arguments: bytes) -> CallDelta:
        self.call_count += name is not None
        return CallDelta(self.call_count - 1, name, self._arguments.feed(arguments))
