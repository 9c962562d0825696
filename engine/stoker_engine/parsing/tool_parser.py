"""Reads an answer from its first call on, and gives every family's arguments as JSON.

The functions that one request may call, in its model's syntax.

Calls that a model writes before it closes its reasoning.

They are real if the answer ends with them, and only a part of the reasoning if anything else
follows. They are held back until that is known.
"""

import copy
import json
from enum import Enum, auto

from stoker_engine.parsing.scanner import (
    DelimiterMatch,
    Delimiters,
    DelimiterScanner,
    ParsedDelta,
    compile_delimiters,
)
from stoker_engine.parsing.syntax import CallSyntax, any_of, literal, pattern
from stoker_engine.parsing.tagged_values import TaggedValue, python_as_json
from stoker_protocol.formats import Schema

KEY = r'[^<>"\n]{1,256}'
"""What can name an argument that stands between tags."""


class ToolSet:
    def __init__(
        self,
        syntax: CallSyntax,
        schemas: dict[str, Schema],
        *,
        several: bool,
        python_types: frozenset[str] = frozenset(),
    ) -> None:
        self.syntax, self.schemas, self.python_types = syntax, schemas, python_types
        self.several = several and syntax.between is not None
        self.head, self.tail = syntax.call.split("$arguments")
        # A call has begun at the first byte of its arguments. Until then it could be any text.
        head = pattern(self.head, name=f"(?P<name>{any_of(list(schemas))})")
        head += pattern(" ") + "(?P<again><)" if syntax.tags else r"(?P<again>\{)"
        self.first_call = pattern(f" {syntax.opening} " if syntax.opening else " ") + head
        self.next_call = compile_delimiters(call=head)
        self._values: dict[tuple[str, str | None], TaggedValue] = {}
        if tags := syntax.tags:
            key = pattern(tags.key, key='(?P<name>[^<>"\\n]{1,1024})')  # It counts bytes.
            self.next_key = compile_delimiters(key=key, tail=pattern(self.tail.strip()))
            self.value_end = compile_delimiters(end=f"(?:{literal(tags.pad)})?{literal(tags.end)}")

    def value(self, name: str, key: str | None) -> TaggedValue:
        """How an argument stands between tags. None is any that the schema does not list."""
        schema = self.schemas[name]
        listed = schema.get("properties", {})
        key = key if key in listed else None
        if (name, key) not in self._values:
            given = schema.get("additionalProperties", True) if key is None else listed[key]
            self._values[name, key] = TaggedValue.of(given, schema, self.python_types)
        return self._values[name, key]

    def after_arguments(self) -> tuple[Delimiters, Delimiters]:
        """What follows the arguments of the last call, and what follows those of any call."""
        syntax, tail = self.syntax, "" if self.syntax.tags else self.tail
        end = pattern(f"{tail} {syntax.closing}".rstrip() + " ")
        further = pattern(f"{tail} {syntax.between or ''} {self.head} ", name=r"[\w.-]{1,128}")
        return compile_delimiters(end=end), compile_delimiters(end=end, further=further)


_IN_A_STRING = {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in b'"\\'}
_IN_A_STRING |= {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in range(32)}


class _CallState(Enum):
    OBJECT = auto()
    KEY = auto()
    VALUE = auto()
    """Its first byte will say what kind it is."""
    JSON_VALUE = auto()
    PYTHON_VALUE = auto()
    STRING = auto()
    STRING_OR_OTHER = auto()
    BETWEEN_CALLS = auto()


class ToolCallParser(DelimiterScanner):
    """A shallow copy is a reader of its own."""

    def __init__(self, toolbox: ToolSet, header: DelimiterMatch, out: ParsedDelta) -> None:
        self._toolbox = toolbox
        self._depth = 0
        self._quote, self._escaped = b"", False
        self._undecided = b""
        self._begin(header, out)

    @property
    def between_calls(self) -> bool:
        return self._at is _CallState.BETWEEN_CALLS

    def _begin(self, header: DelimiterMatch, out: ParsedDelta) -> None:
        self._name, self._keys = header["name"].decode(), 0
        tagged = self._toolbox.syntax.tags is not None
        self._at = _CallState.KEY if tagged else _CallState.OBJECT
        out.calls.append((self._name, b"{" if tagged else b""))

    def _cues(self) -> Delimiters | None:
        if self._at is _CallState.BETWEEN_CALLS:
            return self._toolbox.next_call
        if self._at is _CallState.KEY:
            return self._toolbox.next_key
        return None if self._at is _CallState.OBJECT or self._quote else self._toolbox.value_end

    def _on_text(self, byte: bytes, out: ParsedDelta) -> None:
        if self._at is _CallState.VALUE:
            self._at = self._kind_of_value(byte)
        match self._at:
            case _CallState.OBJECT | _CallState.JSON_VALUE:
                _add(out, byte)
                self._follow_nesting(byte)
            case _CallState.PYTHON_VALUE:
                self._undecided += byte
                self._follow_nesting(byte)
            case _CallState.STRING:
                _add(out, _IN_A_STRING.get(byte, byte))
            case _CallState.STRING_OR_OTHER:
                self._undecided += byte

    def _kind_of_value(self, first: bytes) -> _CallState:
        value = self._value
        if value.strings and first not in value.brackets:
            return _CallState.STRING_OR_OTHER
        in_python = b"TFN[{" if value.python_types & {"array", "object"} else b"TFN"
        return _CallState.PYTHON_VALUE if first in in_python else _CallState.JSON_VALUE

    def _follow_nesting(self, byte: bytes) -> None:
        if self._quote:
            self._quote = self._quote if self._escaped or byte != self._quote else b""
            self._escaped = byte == b"\\" and not self._escaped
        elif byte in b"\"'":
            self._quote = byte
        elif self._at is _CallState.OBJECT:
            self._depth += (byte == b"{") - (byte == b"}")
            self._at = _CallState.OBJECT if self._depth else _CallState.BETWEEN_CALLS

    def _on_cue(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        match found.lastgroup:
            case "call":
                self._begin(found, out)
            case "key":
                self._begin_value(found["name"].decode(errors="replace"), out)
            case "end":
                self._end_value(out)
            case "tail":
                _add(out, b"}")
                self._at = _CallState.BETWEEN_CALLS

    def _begin_value(self, key: str, out: ParsedDelta) -> None:
        _add(out, f"{', ' if self._keys else ''}{json.dumps(key, ensure_ascii=False)}: ".encode())
        self._keys += 1
        self._value, self._undecided = self._toolbox.value(self._name, key), b""
        self._at = (
            _CallState.STRING
            if self._value.strings and not self._value.others
            else _CallState.VALUE
        )
        if self._at is _CallState.STRING:
            _add(out, b'"')

    def _end_value(self, out: ParsedDelta) -> None:
        if self._at is _CallState.STRING:
            _add(out, b'"')
        elif self._at is _CallState.PYTHON_VALUE:
            _add(out, python_as_json(self._undecided))
        elif self._at is not _CallState.JSON_VALUE:
            _add(out, self._value.text_as_json(self._undecided))
        self._at = _CallState.KEY


def _add(out: ParsedDelta, data: bytes) -> None:
    name, so_far = out.calls.pop() if out.calls else (None, b"")
    out.calls.append((name, so_far + data))


class TentativeCalls:
    """The calls in the reasoning that may yet end the answer."""

    def __init__(
        self,
        toolbox: ToolSet,
        header: DelimiterMatch,
        after_arguments: tuple[Delimiters, Delimiters],
    ) -> None:
        self._end, self._end_or_call = after_arguments
        self.parsed = ParsedDelta(source=header[0][:-1])
        self._reader = ToolCallParser(toolbox, header, self.parsed)
        self._trailing = b""
        """What has come since the last call's arguments ended."""

    def __copy__(self) -> "TentativeCalls":
        twin = TentativeCalls.__new__(TentativeCalls)
        vars(twin).update(vars(self))
        twin.parsed = ParsedDelta(calls=[*self.parsed.calls], source=self.parsed.source)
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
