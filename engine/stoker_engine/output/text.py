"""From tokens' bytes to text: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """Return the text that is now safe to show. After the `last` bytes, none will follow."""
        text = self._held + self._decoder.decode(data, final=last)
        found = [at for stop in self._stop_strings if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = min((_start_of_tail(text, stop) for stop in self._stop_strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """Return what was held for a stop string. Half a character is left out."""
        held, self._held = self._held, ""
        return held


def _start_of_tail(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that could still grow into `stop`."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
