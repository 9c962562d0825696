"""Finds delimiters in a byte stream. It reads byte by byte, so token boundaries do not matter."""

from dataclasses import dataclass, field

import regex

Delimiters = regex.Pattern[bytes]
DelimiterMatch = regex.Match[bytes]


def compile_delimiters(**patterns: str | None) -> Delimiters:
    """Compile named delimiters into one pattern. No delimiter may be a prefix of another.

    The bytes that a group named `again` matches are scanned again after the delimiter.
    """
    named = [f"(?P<{name}>{each})" for name, each in patterns.items() if each]
    return regex.compile(("|".join(named) or "(?!)").encode())


@dataclass(slots=True)
class ParsedDelta:
    """What the parser found in the bytes that it was last given."""

    content: bytes = b""
    reasoning: bytes = b""
    calls: list[tuple[str | None, bytes]] = field(default_factory=list)
    """Pairs of function name and argument bytes. A name of None continues the latest call."""
    in_reasoning: bool = False
    """Whether any byte was in a reasoning block, counting its markers and the whitespace after."""
    source: bytes = b""
    """The raw text of the tool calls, as the model wrote it."""


class DelimiterScanner:
    """The base class of streaming parsers. It splits bytes into text and delimiters."""

    held = b""
    """Bytes that are held back because they may be the start of a delimiter."""

    def scan(self, data: bytes, out: ParsedDelta) -> None:
        while data:
            held, data = self.held + data[:1], data[1:]
            delimiters = self._delimiters()
            # Keep the GIL. Releasing it for each byte would mean waiting for other busy threads.
            found = (
                delimiters.fullmatch(held, partial=True, concurrent=False) if delimiters else None
            )
            self.held = held if found and found.partial else b""
            if found is None:
                data = held[1:] + data
                self._on_text(held[:1], out)
            elif not found.partial:
                data = (found.groupdict().get("again") or b"") + data
                self._on_delimiter(found, out)

    def finish(self, out: ParsedDelta) -> None:
        """Flush the held bytes as text, at the end of the stream."""
        while self.held:
            held, self.held = self.held, b""
            self._on_text(held[:1], out)
            self.scan(held[1:], out)

    def _delimiters(self) -> Delimiters | None:
        raise NotImplementedError

    def _on_text(self, byte: bytes, out: ParsedDelta) -> None:
        raise NotImplementedError

    def _on_delimiter(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        raise NotImplementedError
