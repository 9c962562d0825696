"""Writes the grammar of a turn's tool calls, from the first one's opening to the end."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stoker_engine.grammar.schema_rewrites import enforceable, standing_alone
from stoker_engine.grammar.sources import MAX_BYTES, GrammarSource, arguments_grammar, check_size
from stoker_engine.parsing.json_schema import constraints, normalised
from stoker_engine.parsing.string_patterns import string_patterns
from stoker_engine.parsing.syntax import ArgumentTags, any_of, literal, pattern
from stoker_engine.parsing.tagged_values import TaggedValue
from stoker_engine.parsing.tool_parser import KEY, ToolSet
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, Schema

MOST_TRACKED = 64
"""llguidance's parameters have this many bits, each of which notes that an argument was given."""

_LISTING = {"type", "properties", "required"}
_PYTHON_TEXT = r"(?:[^'\\\x00-\x1F]|\\[\\'nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*"


def arguments_schema(function: Function, place: str) -> Schema:
    schema: Schema = {"type": "object"}
    schema |= enforceable(normalised(function.parameters or {"properties": {}}))
    properties, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(properties, dict) and isinstance(required, list)
    if schema["type"] != "object" or not well_formed:
        message = f"`{place}` must be an object's schema, with `properties` and a `required` list"
        raise InvalidRequestError(message, param=place)
    # Such a schema allows any further key, which its function would not.
    closes = "properties" in schema and constraints(schema).keys() <= _LISTING
    return schema | {"additionalProperties": False} if closes and not entangled(schema) else schema


def entangled(schema: Schema) -> str | None:
    """What keeps each argument from having a grammar of its own."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    faults = [
        *(f"`{key}`" for key in constraints(schema).keys() - _LISTING - {"additionalProperties"}),
        *(f"the unlisted {k!r:.80}" for k in required if properties.get(str(k), False) is False),
        *(f"the key {key!r:.80}" for key in properties if not re.fullmatch(KEY, key)),
        *(f"{key!r}" for key, each in properties.items() if not isinstance(each, dict | bool)),
        *([f"over {MOST_TRACKED} required arguments"] if len(required) > MOST_TRACKED else []),
    ]
    return faults[0] if faults else None


def calls_source(
    toolbox: ToolSet, places: dict[str, str], *, escapes_unicode: bool
) -> GrammarSource:
    """`places` says where each function's schema is in the request."""
    syntax, writer = toolbox.syntax, _LarkWriter(toolbox, escapes_unicode)
    firsts, laters = [], []
    for at, (name, schema) in enumerate(toolbox.schemas.items()):
        arguments = writer.arguments(name, schema, places[name])
        writer.add(f"rest{at}: {arguments} {_lexeme(toolbox.tail)}")
        firsts.append(f"{_lexeme(f' {syntax.opening} {toolbox.head}', name=name)} rest{at}")
        laters.append(f"{_lexeme(f' {syntax.between} {toolbox.head}', name=name)} rest{at}")
    start = f"({' | '.join(firsts)})"
    start += f" ({' | '.join(laters)})*" if toolbox.several else ""
    if syntax.closing:
        start += _lexeme(f" {syntax.closing}")
    elif toolbox.several:  # Or a newline before the end would have to become another call.
        start += r" /[ \t\r\n]{1,8}/?"
    lark = {"lark_grammar": "\n".join([f"start: {start}", *writer.rules])}
    schemas = {places[name]: schema for name, schema in toolbox.schemas.items()}
    return GrammarSource.of([lark, *writer.schemas.values()], "tools", schemas)


class _LarkWriter:
    def __init__(self, toolbox: ToolSet, escapes_unicode: bool) -> None:
        self._toolbox, self._escapes_unicode = toolbox, escapes_unicode
        self.rules: list[str] = []
        self.schemas: dict[str, Schema] = {}
        self._size = 0
        self._named: dict[str, str] = {}
        self._root: Schema = {}
        """The schema of the function that is being written."""
        self._json_names: dict[str, str] = {}
        self._python_names: dict[str, str] = {}
        self._unwritten: list[tuple[str, Any]] = []

    def add(self, rule: str) -> None:
        self.rules.append(rule)
        self._count(rule)

    def _count(self, text: str) -> None:
        self._size += len(text)
        check_size(self._size, "tools", 2 * MAX_BYTES)

    def _terminal(self, definition: str) -> str:
        if definition not in self._named:
            self._named[definition] = f"TEXT{len(self._named)}"
            self.add(f"{self._named[definition]}: {definition}")
        return self._named[definition]

    def arguments(self, name: str, schema: Schema, place: str) -> str:
        self._root, self._json_names, self._python_names = schema, {}, {}
        tags, fault = self._toolbox.syntax.tags, entangled(schema)
        properties = _properties(schema)
        if tags and fault:
            message = f"`{place}` cannot be enforced: this model's call syntax cannot hold {fault}"
            raise InvalidRequestError(message, param=place)
        if tags:
            return self._tagged_arguments(name, schema, tags)
        if fault or schema.get("additionalProperties") is not False or properties[MOST_TRACKED:]:
            return self._json(schema)
        written = {
            key: f"/{literal(json.dumps(key, ensure_ascii=False))}: ?/ {self._json(each)}"
            for key, each in properties
        }
        return f'"{{" {self._in_any_order(written, schema, "/, ?/")} "}}"'

    def _tagged_arguments(self, name: str, schema: Schema, tags: ArgumentTags) -> str:
        def value(key: str | None, given: Any) -> str:
            return self._tagged(self._toolbox.value(name, key), given, tags)

        written = {
            key: f"{_lexeme(f' {tags.key}', key=key)} {value(key, each)}"
            for key, each in _properties(schema)
        }
        unlisted = None
        if (rest := schema.get("additionalProperties", "properties" not in schema)) is not False:
            before, after = map(_lexeme, f" {tags.key}".split("$key"))
            listed = f" & ~/{any_of([*schema['properties']])}/" if schema.get("properties") else ""
            unlisted = (
                f"{self._terminal(f'{before} (/{KEY}/{listed}) {after}')} {value(None, rest)}"
            )
        while self._unwritten:  # A schema can refer to itself, or be deeper than Python's stack.
            rule, part = self._unwritten.pop()
            self.add(f"{rule}: {' | '.join(self._python_forms(part))}")
        return self._in_any_order(written, schema, "", unlisted)

    def _in_any_order(
        self, written: dict[str, str], schema: Schema, comma: str, unlisted: str | None = None
    ) -> str:
        """Held to the schema's order, a model that skips ahead could never give what it skipped.

        A rule's parameter has a bit for each argument that has been given.
        """
        required = set(schema.get("required", []))
        rule, keys = f"given{len(self.rules)}", sorted(written, key=lambda key: key not in required)
        tracked = [written[key] for key in keys[:MOST_TRACKED]]
        untracked = [*(written[key] for key in keys[MOST_TRACKED:]), *filter(None, [unlisted])]
        ways = [f"{w} {rule}_more::set_bit({i}) %if bit_clear({i})" for i, w in enumerate(tracked)]
        ways += [f"{way} {rule}_more::_" for way in untracked]
        if not ways:
            return ""
        goes_on = f"{comma} {rule}::_"
        goes_on += "" if untracked else f" %if not(is_ones([0:{len(keys)}]))"
        ends = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self.add(f"{rule}::_ : {' | '.join(ways)}")
        self.add(f"{rule}_more::_ : {goes_on} | {ends}")
        self.add(f"{rule}_all: {rule}::0x0")
        return f"{rule}_all" if required else f"{rule}_all?"

    def _json(self, schema: Any) -> str:
        given = schema if isinstance(schema, dict) else {}
        if (key := repr(constraints(given))) not in self._json_names:
            alone = standing_alone(given if given is self._root else constraints(given), self._root)
            alone = {k: value for k, value in alone.items() if k not in ("description", "title")}
            if (text := repr(alone)) not in self.schemas:
                self._count(text)
                grammar = arguments_grammar(alone, escapes_unicode=self._escapes_unicode)
                self.schemas[text] = {"name": f"json{len(self.schemas)}"} | grammar
            self._json_names[key] = f"@{self.schemas[text]['name']}"
        return self._json_names[key]

    def _tagged(self, value: TaggedValue, schema: Any, tags: ArgumentTags) -> str:
        pad, end = literal(tags.pad), literal(tags.end)
        texts = [_text_of(each) for each in value.strings]
        if texts and value.brackets:
            opening = any_of([*value.brackets.decode()])
            texts = [f"({' | '.join(texts)}) & ~/{opening}(?s:.*)/"]
        if value.words:
            texts.append(f"/{any_of([*map(bytes.decode, value.words)])}/")
        ways = []
        if texts:
            text = f"({' | '.join(texts)}) & ~/(?s:.*){end}(?s:.*)/"
            # The pad may be left out, unless the value's own last character would be taken for it.
            padded = f"({text}) /{pad}/ | ({text} & ~/(?s:.*){pad}/)" if pad else text
            ways.append(self._terminal(f"({padded}) /{end}/"))
        others = [each for each in value.others if each["type"] not in ("null", "boolean")]
        if not value.options or (others and (value.brackets or not value.takes_any_text)):
            rest = {"anyOf": others} if value.strings else schema
            forms = [self._json(rest)]
            if value.python_types & {"array", "object"} & {each["type"] for each in others}:
                forms.append(self._python(rest))
            ways.append(f"({' | '.join(forms)}) /(?:{pad})?{end}/")
        return f"({' | '.join(ways)})"

    def _python(self, schema: Any) -> str:
        """The rule for a value as Python's `repr` writes it."""
        if (key := repr(constraints(schema))) not in self._python_names:
            self._python_names[key] = f"python{len(self.rules)}_{len(self._python_names)}"
            self._unwritten.append((self._python_names[key], schema))
        return self._python_names[key]

    def _python_forms(self, schema: Any) -> Iterator[str]:
        """What has no form of its own here, such as a number, is written as JSON."""
        value = TaggedValue.of(schema, self._root, frozenset({"boolean", "null"}))
        if value.words:
            yield f"/{any_of([*map(bytes.decode, value.words)])}/"
        as_json = []
        for option in value.options:
            if form := self._python_container(option):
                yield form
                continue
            as_json.append(option)
            if option["type"] == "string":
                plain = f"{_text_of(option)} & /[^'\\\\\\x00-\\x1F]*/"
                text = plain if len(option) > 1 else f"/{_PYTHON_TEXT}/"
                yield self._terminal(f'"\'" ({text}) "\'"')
        if as_json or not value.options:
            yield self._json({"anyOf": as_json} if as_json else schema)

    def _python_container(self, option: Schema) -> str | None:
        if option["type"] == "array" and option.keys() <= {"type", "items", "minItems", "maxItems"}:
            least, most = option.get("minItems", 0), option.get("maxItems")
            items = option.get("items", True)
            if not (_are_counts(least, most or 0) and most != 0 and _is_schema(items)):
                return None
            item, more = self._python(items), "" if most is None else most - 1
            listed = item + f" (/, ?/ {item}){{{max(least - 1, 0)},{more}}}" * (most != 1)
            return f'"[" ({listed}){"" if least else "?"} "]"'
        listing = isinstance(option.get("properties", {}), dict) and option["type"] == "object"
        if not listing or not isinstance(option.get("required", []), list) or entangled(option):
            return None
        if properties := _properties(option):
            written = {k: f"/{literal(repr(k))}: ?/ {self._python(each)}" for k, each in properties}
            return f'"{{" {self._in_any_order(written, option, "/, ?/")} "}}"'
        if not _is_schema(values := option.get("additionalProperties", True)):
            return None
        pair = f"/'{_PYTHON_TEXT}': ?/ {self._python(values)}"
        return f'"{{" ({pair} (/, ?/ {pair})*)? "}}"'


def _properties(schema: Schema) -> list[tuple[str, Any]]:
    return [(key, each) for key, each in schema.get("properties", {}).items() if each is not False]


def _are_counts(*values: object) -> bool:
    return all(type(each) is int and each >= 0 for each in values)


def _is_schema(value: object) -> bool:
    return value is True or isinstance(value, dict)


def _text_of(string: Schema) -> str:
    return f"({' & '.join(f'/{each}/' for each in string_patterns(string) or ())})"


def _lexeme(notation: str, **given: str) -> str:
    written = pattern(re.sub(" +", " ", notation), **{k: literal(v) for k, v in given.items()})
    return f" /{written}/" if written else ""
