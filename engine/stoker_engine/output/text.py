"""From tokens' bytes to text: whole characters only, and nothing of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence


class TextStream:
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
