"""Parses JSON incrementally, so that its value can be shown while the rest is being generated."""

import json
import re
from dataclasses import dataclass
from typing import Any

# This stops before an escape that is incomplete, or is only the first half of a surrogate pair.
_STRING_BODY = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')
_SCALAR = re.compile(r"[^\s,:\]}]+")

_NOTHING: Any = object()


@dataclass(slots=True)
class _OpenContainer:
    """An array or an object whose closing bracket has not arrived."""

    items: Any
    key: str | None = None
    """In an object, the key whose value comes next."""

    @property
    def expects_key(self) -> bool:
        return isinstance(self.items, dict) and self.key is None

    def add(self, value: Any) -> None:
        if isinstance(self.items, list):
            self.items.append(value)
        elif self.key is None:
            self.key = value
        else:
            self.items[self.key], self.key = value, None

    def copy_with(self, unfinished: Any) -> Any:
        copied = _OpenContainer(self.items.copy(), self.key)
        if unfinished is not _NOTHING and not self.expects_key:
            copied.add(unfinished)
        return copied.items


class PartialJsonParser:
    """Reads a JSON document in pieces. A grammar wrote it, so its punctuation is not checked.

    A string appears as it grows. A number, `true`, `false` or `null` appears only once it is
    complete, so that 125 is never shown as 1 and then 12.
    """

    def __init__(self) -> None:
        self._document = _OpenContainer([])
        self._containers = [self._document]
        self._string: str | None = None
        self._unparsed = ""

    @property
    def value(self) -> Any:
        """The value so far, or None. It shares its finished parts with the later values."""
        value = _NOTHING if self._string is None else self._string
        for container in reversed(self._containers):
            value = container.copy_with(value)
        return value[0] if value else None

    def feed(self, piece: str) -> None:
        """Raises `ValueError` if the text cannot be JSON."""
        text, position = self._unparsed + piece, 0
        while position < len(text):
            read = self._read_token if self._string is None else self._read_string
            if (end := read(text, position)) == position:
                break
            position = end
        self._unparsed = text[position:]

    def _read_token(self, text: str, position: int) -> int:
        character = text[position]
        if character == '"':
            self._string = ""
        elif character in "[{":
            self._containers.append(_OpenContainer([] if character == "[" else {}))
        elif character in "]}":
            if self._containers[-1] is self._document:
                raise ValueError(f"Nothing is open for {character!r} to close")
            finished = self._containers.pop()
            self._containers[-1].add(finished.items)
        elif scalar := _SCALAR.match(text, position):
            if scalar.end() == len(text):
                return position
            self._containers[-1].add(json.loads(scalar[0]))
            return scalar.end()
        return position + 1

    def _read_string(self, text: str, position: int) -> int:
        body = _STRING_BODY.match(text, position)
        assert body is not None
        assert self._string is not None
        self._string += json.loads(f'"{body[0]}"')
        if not text.startswith('"', body.end()):
            return body.end()
        self._containers[-1].add(self._string)
        self._string = None
        return body.end() + 1
