"""Parses an answer's tool calls, and converts every model family's arguments to JSON."""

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

ARGUMENT_KEY = r'[^<>"\n]{1,256}'
"""The pattern of an argument's name in a tagged syntax."""


class ToolSet:
    """The functions that one request may call, with the delimiters of the model's call syntax."""

    def __init__(
        self,
        syntax: CallSyntax,
        schemas: dict[str, Schema],
        *,
        parallel: bool,
        python_types: frozenset[str] = frozenset(),
    ) -> None:
        self.syntax, self.schemas, self.python_types = syntax, schemas, python_types
        self.parallel = parallel and syntax.separator is not None
        self.head, self.tail = syntax.call.split("$arguments")
        # A call is recognised at the first byte of its arguments. Until then it may be plain text.
        head = pattern(self.head, name=f"(?P<name>{any_of(list(schemas))})")
        head += pattern(" ") + "(?P<again><)" if syntax.tags else r"(?P<again>\{)"
        self.first_call = pattern(f" {syntax.opening} " if syntax.opening else " ") + head
        self.next_call = compile_delimiters(call=head)
        self._values: dict[tuple[str, str | None], TaggedValue] = {}
        if tags := syntax.tags:
            # The limit is in bytes here, and a character has up to four.
            key = pattern(tags.key, key='(?P<name>[^<>"\\n]{1,1024})')
            self.next_key = compile_delimiters(key=key, tail=pattern(self.tail.strip()))
            self.value_end = compile_delimiters(end=f"(?:{literal(tags.pad)})?{literal(tags.end)}")

    def tagged_value(self, name: str, key: str | None) -> TaggedValue:
        """Describe one tagged argument. A key of None means any that the schema does not list."""
        schema = self.schemas[name]
        properties = schema.get("properties", {})
        key = key if key in properties else None
        if (name, key) not in self._values:
            value_schema = (
                schema.get("additionalProperties", True) if key is None else properties[key]
            )
            self._values[name, key] = TaggedValue.of(value_schema, schema, self.python_types)
        return self._values[name, key]

    def after_arguments(self) -> tuple[Delimiters, Delimiters]:
        """Return the patterns that follow the last call's arguments, and any call's arguments."""
        syntax, tail = self.syntax, "" if self.syntax.tags else self.tail
        end = pattern(f"{tail} {syntax.closing}".rstrip() + " ")
        next_call = pattern(f"{tail} {syntax.separator or ''} {self.head} ", name=r"[\w.-]{1,128}")
        return compile_delimiters(end=end), compile_delimiters(end=end, next_call=next_call)


_JSON_ESCAPES = {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in b'"\\'}
_JSON_ESCAPES |= {bytes([each]): json.dumps(chr(each))[1:-1].encode() for each in range(32)}


class _CallState(Enum):
    """The part of a tool call that the parser is in."""

    OBJECT = auto()
    KEY = auto()
    VALUE = auto()
    """A value is about to start, and its first byte decides which of the states below applies."""
    JSON_VALUE = auto()
    PYTHON_VALUE = auto()
    STRING = auto()
    STRING_OR_OTHER = auto()
    BETWEEN_CALLS = auto()


class ToolCallParser(DelimiterScanner):
    """The streaming parser of tool calls. `copy.copy` gives an independent parser."""

    def __init__(self, tool_set: ToolSet, header: DelimiterMatch, out: ParsedDelta) -> None:
        self._tool_set = tool_set
        self._depth = 0
        self._quote, self._escaped = b"", False
        self._buffered_value = b""
        self._begin_call(header, out)

    @property
    def between_calls(self) -> bool:
        return self._state is _CallState.BETWEEN_CALLS

    def _begin_call(self, header: DelimiterMatch, out: ParsedDelta) -> None:
        self._name, self._key_count = header["name"].decode(), 0
        tagged = self._tool_set.syntax.tags is not None
        self._state = _CallState.KEY if tagged else _CallState.OBJECT
        out.calls.append((self._name, b"{" if tagged else b""))

    def _delimiters(self) -> Delimiters | None:
        if self._state is _CallState.BETWEEN_CALLS:
            return self._tool_set.next_call
        if self._state is _CallState.KEY:
            return self._tool_set.next_key
        return None if self._state is _CallState.OBJECT or self._quote else self._tool_set.value_end

    def _on_text(self, byte: bytes, out: ParsedDelta) -> None:
        if self._state is _CallState.VALUE:
            self._state = self._kind_of_value(byte)
        match self._state:
            case _CallState.OBJECT | _CallState.JSON_VALUE:
                _append_arguments(out, byte)
                self._track_nesting(byte)
            case _CallState.PYTHON_VALUE:
                self._buffered_value += byte
                self._track_nesting(byte)
            case _CallState.STRING:
                _append_arguments(out, _JSON_ESCAPES.get(byte, byte))
            case _CallState.STRING_OR_OTHER:
                self._buffered_value += byte

    def _kind_of_value(self, first: bytes) -> _CallState:
        value = self._value
        if value.strings and first not in value.brackets:
            return _CallState.STRING_OR_OTHER
        in_python = b"TFN[{" if value.python_types & {"array", "object"} else b"TFN"
        return _CallState.PYTHON_VALUE if first in in_python else _CallState.JSON_VALUE

    def _track_nesting(self, byte: bytes) -> None:
        if self._quote:
            self._quote = self._quote if self._escaped or byte != self._quote else b""
            self._escaped = byte == b"\\" and not self._escaped
        elif byte in b"\"'":
            self._quote = byte
        elif self._state is _CallState.OBJECT:
            self._depth += (byte == b"{") - (byte == b"}")
            self._state = _CallState.OBJECT if self._depth else _CallState.BETWEEN_CALLS

    def _on_delimiter(self, found: DelimiterMatch, out: ParsedDelta) -> None:
        match found.lastgroup:
            case "call":
                self._begin_call(found, out)
            case "key":
                self._begin_value(found["name"].decode(errors="replace"), out)
            case "end":
                self._end_value(out)
            case "tail":
                _append_arguments(out, b"}")
                self._state = _CallState.BETWEEN_CALLS

    def _begin_value(self, key: str, out: ParsedDelta) -> None:
        separator = ", " if self._key_count else ""
        _append_arguments(out, f"{separator}{json.dumps(key, ensure_ascii=False)}: ".encode())
        self._key_count += 1
        self._value, self._buffered_value = self._tool_set.tagged_value(self._name, key), b""
        self._state = (
            _CallState.STRING
            if self._value.strings and not self._value.non_strings
            else _CallState.VALUE
        )
        if self._state is _CallState.STRING:
            _append_arguments(out, b'"')

    def _end_value(self, out: ParsedDelta) -> None:
        if self._state is _CallState.STRING:
            _append_arguments(out, b'"')
        elif self._state is _CallState.PYTHON_VALUE:
            _append_arguments(out, python_as_json(self._buffered_value))
        elif self._state is not _CallState.JSON_VALUE:
            _append_arguments(out, self._value.text_as_json(self._buffered_value))
        self._state = _CallState.KEY


def _append_arguments(out: ParsedDelta, data: bytes) -> None:
    name, so_far = out.calls.pop() if out.calls else (None, b"")
    out.calls.append((name, so_far + data))


class TentativeCalls:
    """Tool calls that a model writes before it closes its reasoning.

    They count as calls if the answer ends with them, and as reasoning if anything else follows.
    They are held back until that is known.
    """

    def __init__(
        self,
        tool_set: ToolSet,
        header: DelimiterMatch,
        after_arguments: tuple[Delimiters, Delimiters],
    ) -> None:
        self._end, self._end_or_call = after_arguments
        self.parsed = ParsedDelta(source=header[0][:-1])
        self._parser = ToolCallParser(tool_set, header, self.parsed)
        self._trailing = b""
        """The bytes since the end of the last call's arguments."""

    def __copy__(self) -> "TentativeCalls":
        clone = TentativeCalls.__new__(TentativeCalls)
        vars(clone).update(vars(self))
        clone.parsed = ParsedDelta(calls=[*self.parsed.calls], source=self.parsed.source)
        clone._parser = copy.copy(self._parser)
        return clone

    @property
    def complete(self) -> bool:
        return self._parser.between_calls and bool(self._end.fullmatch(self._trailing))

    def add(self, byte: bytes) -> bool:
        """Add a byte, and return whether the text can still consist of tool calls only."""
        was_between = self._parser.between_calls
        self.parsed.source += byte
        self._parser.scan(byte, self.parsed)
        if not (was_between and self._parser.between_calls):
            self._trailing = b""
            return True
        self._trailing += byte
        return bool(self._end_or_call.fullmatch(self._trailing, partial=True, concurrent=False))
