"""Reads an answer from its first call on, and gives every family's arguments as JSON."""

import json
from enum import Enum, auto

from stoker_engine.parsing.scanner import Cues, Found, Parsed, Scanner
from stoker_engine.parsing.toolbox import Toolbox
from stoker_engine.parsing.values import python_as_json

_IN_A_STRING = {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in b'"\\'}
_IN_A_STRING |= {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in range(32)}


class _At(Enum):
    OBJECT = auto()
    KEY = auto()
    VALUE = auto()
    """Its first byte will say what kind it is."""
    JSON_VALUE = auto()
    PYTHON_VALUE = auto()
    STRING = auto()
    STRING_OR_OTHER = auto()
    BETWEEN_CALLS = auto()


class CallReader(Scanner):
    """A shallow copy is a reader of its own."""

    def __init__(self, toolbox: Toolbox, header: Found, out: Parsed) -> None:
        self._toolbox = toolbox
        self._depth = 0
        self._quote, self._escaped = b"", False
        self._undecided = b""
        self._begin(header, out)

    @property
    def between_calls(self) -> bool:
        return self._at is _At.BETWEEN_CALLS

    def _begin(self, header: Found, out: Parsed) -> None:
        self._name, self._keys = header["name"].decode(), 0
        tagged = self._toolbox.syntax.tags is not None
        self._at = _At.KEY if tagged else _At.OBJECT
        out.calls.append((self._name, b"{" if tagged else b""))

    def _cues(self) -> Cues | None:
        if self._at is _At.BETWEEN_CALLS:
            return self._toolbox.next_call
        if self._at is _At.KEY:
            return self._toolbox.next_key
        return None if self._at is _At.OBJECT or self._quote else self._toolbox.value_end

    def _on_text(self, byte: bytes, out: Parsed) -> None:
        if self._at is _At.VALUE:
            self._at = self._kind_of_value(byte)
        match self._at:
            case _At.OBJECT | _At.JSON_VALUE:
                _add(out, byte)
                self._follow_nesting(byte)
            case _At.PYTHON_VALUE:
                self._undecided += byte
                self._follow_nesting(byte)
            case _At.STRING:
                _add(out, _IN_A_STRING.get(byte, byte))
            case _At.STRING_OR_OTHER:
                self._undecided += byte

    def _kind_of_value(self, first: bytes) -> _At:
        value = self._value
        if value.strings and first not in value.brackets:
            return _At.STRING_OR_OTHER
        in_python = b"TFN[{" if value.python_types & {"array", "object"} else b"TFN"
        return _At.PYTHON_VALUE if first in in_python else _At.JSON_VALUE

    def _follow_nesting(self, byte: bytes) -> None:
        if self._quote:
            self._quote = self._quote if self._escaped or byte != self._quote else b""
            self._escaped = byte == b"\\" and not self._escaped
        elif byte in b"\"'":
            self._quote = byte
        elif self._at is _At.OBJECT:
            self._depth += (byte == b"{") - (byte == b"}")
            self._at = _At.OBJECT if self._depth else _At.BETWEEN_CALLS

    def _on_cue(self, found: Found, out: Parsed) -> None:
        match found.lastgroup:
            case "call":
                self._begin(found, out)
            case "key":
                self._begin_value(found["name"].decode(errors="replace"), out)
            case "end":
                self._end_value(out)
            case "tail":
                _add(out, b"}")
                self._at = _At.BETWEEN_CALLS

    def _begin_value(self, key: str, out: Parsed) -> None:
        _add(out, f"{', ' if self._keys else ''}{json.dumps(key, ensure_ascii=False)}: ".encode())
        self._keys += 1
        self._value, self._undecided = self._toolbox.value(self._name, key), b""
        self._at = _At.STRING if self._value.strings and not self._value.others else _At.VALUE
        if self._at is _At.STRING:
            _add(out, b'"')

    def _end_value(self, out: Parsed) -> None:
        if self._at is _At.STRING:
            _add(out, b'"')
        elif self._at is _At.PYTHON_VALUE:
            _add(out, python_as_json(self._undecided))
        elif self._at is not _At.JSON_VALUE:
            _add(out, self._value.text_as_json(self._undecided))
        self._at = _At.KEY


def _add(out: Parsed, data: bytes) -> None:
    name, so_far = out.calls.pop() if out.calls else (None, b"")
    out.calls.append((name, so_far + data))
