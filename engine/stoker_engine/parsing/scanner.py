"""Finds cues in a stream of bytes. It goes byte by byte, so where the tokens end cannot matter."""

from dataclasses import dataclass, field

import regex

Delimiters = regex.Pattern[bytes]
DelimiterMatch = regex.Match[bytes]


def compile_delimiters(**patterns: str | None) -> Delimiters:
    """No cue may be the beginning of another. A group named `again` is scanned once more."""
    named = [f"(?P<{name}>{each})" for name, each in patterns.items() if each]
    return regex.compile(("|".join(named) or "(?!)").encode())


@dataclass(slots=True)
class ParsedDelta:
    content: bytes = b""
    reasoning: bytes = b""
    calls: list[tuple[str | None, bytes]] = field(default_factory=list)
    """A name where a call begins, and what is added to the arguments of the latest."""
    reasoned: bool = False
    """Whether it held any of a reasoning block, the markers and the gap after them included."""
    source: bytes = b""
    """The calls as the model wrote them."""


class DelimiterScanner:
    held = b""
    """Bytes that may yet grow into a cue."""

    def scan(self, data: bytes, out: ParsedDelta) -> None:
        while data:
            held, data = self.held + data[:1], data[1:]
            cues = self._cues()
            # Giving up the GIL for each byte would make this thread wait for any that is busy.
            found = cues.fullmatch(held, partial=True, concurrent=False) if cues else None
            self.held = held if found and found.partial else b""
            if found is None:
                data = held[1:] + data
                self._on_text(held[:1], out)
            elif not found.partial:
                data = (found.groupdict().get("again") or b"") + data
                self._on_cue(found, out)

    def finish(self, out: ParsedDelta) -> None:
        """Nothing follows, so what was held is text."""
        while self.held:
            held, self.held = self.held, b""
            self._on_text(held[:1], out)
            self.scan(held[1:], out)

    def _cues(self) -> Delimiters | None:
        raise NotImplementedError

    def _on_text(self, byte: bytes, out: ParsedDelta) -> None:
        raise NotImplementedError

    def _on_cue(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        raise NotImplementedError
