"""Parses an answer's tool calls, and converts every model family's arguments to JSON."""

import copy
import json
from enum import Enum, auto
from typing import Any, NamedTuple

from stoker_engine.parsing.literal_values import LiteralConverter
from stoker_engine.parsing.scanner import (
    DelimiterMatch,
    Delimiters,
    DelimiterScanner,
    ParsedDelta,
    compile_delimiters,
)
from stoker_engine.parsing.syntax import ArgumentTags, CallSyntax, any_of, literal, pattern
from stoker_engine.parsing.tagged_values import JSON_ESCAPES, TaggedValue, TagTree, python_as_json
from stoker_protocol.formats import Schema

ARGUMENT_KEY = r'[^<>"\n]{1,256}'
"""The pattern of an argument's name in a tagged syntax."""
_ANY_NAME = r"[\w.-]{1,128}"
_MAX_TAG_DEPTH = 64


class ValueDelimiters(NamedTuple):
    """The delimiters at the start of a tagged value, within it, and within its wrapper."""

    at_start: Delimiters
    within: Delimiters
    within_wrapper: Delimiters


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
        starts = [syntax.literals.brackets if syntax.literals else "{"]
        if syntax.tags:
            starts = [each.lstrip().removeprefix("\\") for each in (syntax.tags.key, self.tail)]
        first_bytes = "".join(rf"\x{each.encode()[0]:02x}" for each in starts)
        head += pattern("" if syntax.literals else " ") + f"(?P<again>[{first_bytes}])"
        self.first_call = pattern(f" {syntax.opening} " if syntax.opening else " ") + head
        self.next_call = compile_delimiters(call=head)
        self._values: dict[tuple[str, str | None], TaggedValue] = {}
        if tags := syntax.tags:
            self._compile_tag_delimiters(tags)

    def _compile_tag_delimiters(self, tags: ArgumentTags) -> None:
        any_key = _any_key(tags)
        labels = any_of([label for _, label in tags.type_labels])
        key = pattern(tags.key, key=f"(?P<name>{any_key})", type=f"(?P<label>{labels})")
        self.next_key = compile_delimiters(tail=pattern(self.tail.strip(), name=_ANY_NAME), key=key)
        self.nested_tag = compile_delimiters(end=_end_pattern(tags, any_key), child=key)

    def value_delimiters(self, name: str, key: str) -> ValueDelimiters:
        """Return the delimiters in one tagged value."""
        # As in the grammar, an end tag must repeat the key only if the schema lists that key.
        is_listed = key in self.schemas[name].get("properties", {})
        tags = self.syntax.tags
        assert tags
        end = _end_pattern(tags, literal(key) if is_listed else _any_key(tags))
        wrapper_start, wrapper_end = map(literal, tags.wrapper or ("", ""))
        return ValueDelimiters(
            compile_delimiters(end=end, wrapper=wrapper_start),
            compile_delimiters(end=end),
            compile_delimiters(end=wrapper_end + end),
        )

    def argument_schema(self, name: str, key: str | None) -> Any:
        schema = self.schemas[name]
        return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))

    def tagged_value(self, name: str, key: str | None) -> TaggedValue:
        """Describe one tagged argument. A key of None means any that the schema does not list."""
        schema = self.schemas[name]
        key = key if key in schema.get("properties", {}) else None
        if (name, key) not in self._values:
            self._values[name, key] = (
                TaggedValue([], frozenset())
                if self.syntax.tags and self.syntax.tags.json_strings
                else TaggedValue.of(self.argument_schema(name, key), schema, self.python_types)
            )
        return self._values[name, key]

    def after_arguments(self) -> tuple[Delimiters, Delimiters]:
        """Return the patterns that follow the last call's arguments, and any call's arguments."""
        syntax, tail = self.syntax, "" if self.syntax.tags else self.tail
        end = pattern(f"{tail} {syntax.closing}".rstrip() + " ", name=_ANY_NAME)
        next_call = pattern(f"{tail} {syntax.separator or ''} {self.head} ", name=_ANY_NAME)
        return compile_delimiters(end=end), compile_delimiters(end=end, next_call=next_call)


def _any_key(tags: ArgumentTags) -> str:
    # The limit is in bytes here, and a character has up to four.
    return tags.key_start + r'[^<>"\n]{0,1023}?'


def _end_pattern(tags: ArgumentTags, key_pattern: str) -> str:
    return f"(?:{literal(tags.pad)})?{tags.end_pattern(key_pattern)}"


class _CallState(Enum):
    """The part of a tool call that the parser is in."""

    OBJECT = auto()
    LITERALS = auto()
    KEY = auto()
    VALUE = auto()
    """A value is about to start, and its first byte decides which of the states below applies."""
    JSON_VALUE = auto()
    PYTHON_VALUE = auto()
    STRING = auto()
    WRAPPED_STRING = auto()
    STRING_OR_OTHER = auto()
    NESTED_TAGS = auto()
    BETWEEN_CALLS = auto()


class ToolCallParser(DelimiterScanner):
    """The streaming parser of tool calls. `copy.copy` gives an independent parser."""

    def __init__(self, tool_set: ToolSet, header: DelimiterMatch, out: ParsedDelta) -> None:
        self._tool_set = tool_set
        self._depth = 0
        self._quote, self._escaped = b"", False
        self._buffered_value = b""
        self._converter: LiteralConverter | None = None
        self._nested_tags: tuple[tuple[bytes, str | None], ...] = ()
        """The tags in the current value: the text before each, and its key or None for an end."""
        self._begin_call(header, out)

    def __copy__(self) -> "ToolCallParser":
        clone = ToolCallParser.__new__(ToolCallParser)
        vars(clone).update(vars(self), _converter=copy.copy(self._converter))
        return clone

    @property
    def between_calls(self) -> bool:
        return self._state is _CallState.BETWEEN_CALLS

    def _begin_call(self, header: DelimiterMatch, out: ParsedDelta) -> None:
        self._name, self._key_count = header["name"].decode(), 0
        syntax = self._tool_set.syntax
        self._state = _CallState.KEY if syntax.tags else _CallState.OBJECT
        if syntax.literals:
            self._state, self._converter = _CallState.LITERALS, LiteralConverter(syntax.literals)
        out.calls.append((self._name, b"{" if syntax.tags else b""))

    def _delimiters(self) -> Delimiters | None:
        match self._state:
            case _CallState.BETWEEN_CALLS:
                return self._tool_set.next_call
            case _CallState.KEY:
                return self._tool_set.next_key
            case _CallState.OBJECT | _CallState.LITERALS:
                return None
            case _CallState.VALUE:
                return self._value_delimiters.at_start
            case _CallState.WRAPPED_STRING:
                return self._value_delimiters.within_wrapper
            case _CallState.NESTED_TAGS:
                return self._tool_set.nested_tag
        return None if self._quote else self._value_delimiters.within

    def _on_text(self, byte: bytes, out: ParsedDelta) -> None:
        if self._state is _CallState.VALUE:
            self._state = self._kind_of_value(byte)
            if self._state is _CallState.STRING:
                _append_arguments(out, b'"')
        match self._state:
            case _CallState.OBJECT | _CallState.JSON_VALUE:
                _append_arguments(out, byte)
                self._track_nesting(byte)
            case _CallState.PYTHON_VALUE:
                self._buffered_value += byte
                self._track_nesting(byte)
            case _CallState.STRING | _CallState.WRAPPED_STRING:
                _append_arguments(out, JSON_ESCAPES.get(byte, byte))
            case _CallState.STRING_OR_OTHER | _CallState.NESTED_TAGS:
                self._buffered_value += byte
            case _CallState.LITERALS:
                assert self._converter
                self._converter.scan(byte, converted := ParsedDelta())
                if converted.content:
                    _append_arguments(out, converted.content)
                if self._converter.finished:
                    self._state = _CallState.BETWEEN_CALLS

    def _kind_of_value(self, first: bytes) -> _CallState:
        value = self._value
        if value.strings and not value.non_strings:
            return _CallState.STRING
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
                self._begin_value(found, out)
            case "wrapper":
                self._state = _CallState.WRAPPED_STRING
                _append_arguments(out, b'"')
            case "child":
                self._add_nested_tag(found["name"].decode(errors="replace"))
            case "end" if self._depth:
                self._add_nested_tag(None)
            case "end":
                self._end_value(out)
            case "tail":
                _append_arguments(out, b"}")
                self._state = _CallState.BETWEEN_CALLS

    def _begin_value(self, tag: DelimiterMatch, out: ParsedDelta) -> None:
        tags, key = self._tool_set.syntax.tags, tag["name"].decode(errors="replace")
        assert tags
        separator = ", " if self._key_count else ""
        _append_arguments(out, f"{separator}{json.dumps(key, ensure_ascii=False)}: ".encode())
        self._key, self._key_count = key, self._key_count + 1
        self._value, self._buffered_value = self._tool_set.tagged_value(self._name, key), b""
        self._value_delimiters = self._tool_set.value_delimiters(self._name, key)
        if tags.type_labels:
            self._value = self._value.with_label(tag["label"].decode(), tags)
        is_nested = tags.item_key and self._value.non_strings
        self._state = _CallState.NESTED_TAGS if is_nested else _CallState.VALUE

    def _add_nested_tag(self, key: str | None) -> None:
        self._nested_tags += ((self._buffered_value, key),)
        self._buffered_value = b""
        self._depth += -1 if key is None else 1

    def _nested_value(self) -> bytes:
        """Return the JSON of the value that the nested tags describe."""
        path, tool_set = [TagTree()], self._tool_set
        for text, key in self._nested_tags:
            if key is None:
                path.pop().text = text
                continue
            if len(path) <= _MAX_TAG_DEPTH:  # Deeper tags are dropped, as conversion is recursive.
                path[-1].children.append((key, child := TagTree()))
            path.append(child if len(path) <= _MAX_TAG_DEPTH else TagTree())
        path[0].text, self._nested_tags = self._buffered_value, ()
        assert tool_set.syntax.tags
        schema = tool_set.argument_schema(self._name, self._key)
        item_key = str(tool_set.syntax.tags.item_key)
        return path[0].as_json(schema, tool_set.schemas[self._name], item_key)

    def _end_value(self, out: ParsedDelta) -> None:
        if self._state in (_CallState.STRING, _CallState.WRAPPED_STRING):
            _append_arguments(out, b'"')
        elif self._state is _CallState.NESTED_TAGS:
            _append_arguments(out, self._nested_value())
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
