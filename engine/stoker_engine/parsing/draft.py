"""Calls that a model writes before it closes its reasoning.

They are real if the answer ends with them, and only a part of the reasoning if anything else
follows. They are held back until that is known.
"""

import copy

from stoker_engine.parsing.calls import CallReader
from stoker_engine.parsing.scanner import Cues, Found, Parsed
from stoker_engine.parsing.toolbox import Toolbox


class DraftCalls:
    """The calls in the reasoning that may yet end the answer."""

    def __init__(self, toolbox: Toolbox, header: Found, after_arguments: tuple[Cues, Cues]) -> None:
        self._end, self._end_or_call = after_arguments
        self.parsed = Parsed(source=header[0][:-1])
        self._reader = CallReader(toolbox, header, self.parsed)
        self._trailing = b""
        """What has come since the last call's arguments ended."""

    def __copy__(self) -> "DraftCalls":
        twin = DraftCalls.__new__(DraftCalls)
        vars(twin).update(vars(self))
        twin.parsed = Parsed(calls=[*self.parsed.calls], source=self.parsed.source)
        twin._reader = copy.copy(self._reader)
        return twin

    @property
    def complete(self) -> bool:
        return self._reader.between_calls and bool(self._end.fullmatch(self._trailing))

    def add(self, byte: bytes) -> bool:
        """Return whether the text can still be calls and nothing else."""
        was_between = self._reader.between_calls
        self.parsed.source += byte
        self._reader.scan(byte, self.parsed)
        if not (was_between and self._reader.between_calls):
            self._trailing = b""
            return True
        self._trailing += byte
        return bool(self._end_or_call.fullmatch(self._trailing, partial=True, concurrent=False))
