"""Converts tool arguments that are written as literals, such as `(a='x', b=[True])`, to JSON."""

import json

from stoker_engine.parsing.scanner import (
    DelimiterMatch,
    Delimiters,
    DelimiterScanner,
    ParsedDelta,
    compile_delimiters,
)
from stoker_engine.parsing.syntax import LiteralStyle, literal
from stoker_engine.parsing.tagged_values import JSON_ESCAPES, PYTHON_CONSTANTS

_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[^xu])"
_OPENING, _CLOSING = b"({[", b")}]"


class LiteralConverter(DelimiterScanner):
    """The streaming converter of one call's arguments. It writes the JSON to `out.content`."""

    def __init__(self, style: LiteralStyle) -> None:
        self._assignment = style.assignment.encode()
        self._outside_strings = compile_delimiters(raw=literal(style.raw_quote), quote="[\"']")
        self._in_string: Delimiters | None = None
        self._open_brackets = b""
        self._word = b""
        """The unquoted key, number or constant that is being read."""
        self._in_key = False
        self.finished = False

    def _delimiters(self) -> Delimiters:
        return self._in_string or self._outside_strings

    def _on_delimiter(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        if found.lastgroup == "escape":
            out.content += _json_escape(found[0])
            return
        out.content += b'"'
        escape = _ESCAPE if found.lastgroup == "quote" else None
        self._in_string = (
            None
            if self._in_string
            else compile_delimiters(end=literal(found[0].decode()), escape=escape)
        )

    def _on_text(self, byte: bytes, out: ParsedDelta) -> None:
        assignment = self._assignment if len(self._open_brackets) == 1 else b":"
        if self._in_string:
            out.content += JSON_ESCAPES.get(byte, byte)
        elif self._in_key and byte == assignment:
            key = self._take_word().decode(errors="replace")
            out.content += (json.dumps(key, ensure_ascii=False).encode() if key else b"") + b": "
            self._in_key = False
        elif byte in _OPENING:
            self._open_brackets += byte
            self._in_key = byte != b"["
            out.content += b"{" if self._in_key else b"["
        elif byte == b"," or byte in _CLOSING:
            word = self._take_word()
            out.content += PYTHON_CONSTANTS.get(word, word)
            in_array = self._open_brackets.endswith(b"[")
            self._in_key = byte == b"," and not in_array
            if byte == b",":
                out.content += b", "
            else:
                out.content += b"]" if in_array else b"}"
                self._open_brackets = self._open_brackets[:-1]
                self.finished = not self._open_brackets
        else:
            self._word += byte

    def _take_word(self) -> bytes:
        word, self._word = self._word.strip(), b""
        return word


def _json_escape(escape: bytes) -> bytes:
    """Convert one escape sequence of Python or JSON. As in Python, an unknown one is text."""
    letter = escape[1:2]
    if letter == b"x":
        return b"\\u00" + escape[2:]
    if letter == b"'":
        return letter
    return escape if letter in b'"\\/bfnrtu' else b"\\\\" + JSON_ESCAPES.get(letter, letter)
