"""Generates the Lark grammar of an answer's tool calls, from the first call to the end."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from stoker_engine.grammar.schema_rewrites import rewrite_for_llguidance, standalone_schema
from stoker_engine.grammar.sources import (
    INDENT,
    MAX_BYTES,
    GrammarSource,
    arguments_grammar,
    check_size,
)
from stoker_engine.grammar.string_grammars import with_grammar_as_pattern
from stoker_engine.parsing.json_schema import constraints, normalise_schema
from stoker_engine.parsing.syntax import ArgumentTags, LiteralStyle, any_of, literal, pattern
from stoker_engine.parsing.tagged_values import TaggedValue, string_patterns
from stoker_engine.parsing.tool_parser import ARGUMENT_KEY, ToolSet
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, Schema

MAX_TRACKED_KEYS = 64
"""A parametric rule in llguidance has this many bits. Each records that one argument was given."""

_BASIC_KEYWORDS = {"type", "properties", "required"}
_PYTHON_TEXT = r"""(?:[^'\\\x00-\x1F]|\\[\\'"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*"""
_JSON_KEY = r'"[^"\\\x00-\x1F]{0,256}"'
# llguidance sees at once that nothing is left when it negates this. With `.*`, which is only valid
# UTF-8, it would have to try every length up to a string's `maxLength`, and fail the answer.
_ANY_BYTES = r"(~/[^\s\S]/)"
# A key that needs no quotes among literals.
_KEY_CHARACTER = r"""[^\x00-\x20"'<>:=,(){}\[\]]"""
_BARE_KEY = f"{_KEY_CHARACTER}+(?: {_KEY_CHARACTER}+)*"


def arguments_schema(function: Function, param: str) -> Schema:
    """Validate a function's parameters, and return the schema that its arguments must match."""
    schema: Schema = {"type": "object"}
    schema |= rewrite_for_llguidance(normalise_schema(function.parameters or {"properties": {}}))
    if isinstance(schema["type"], list) and "object" in schema["type"]:
        schema["type"] = "object"  # A call always has an object, even if the schema allows null.
    properties, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(properties, dict) and isinstance(required, list)
    if schema["type"] != "object" or not well_formed:
        message = f"`{param}` must be an object's schema, with `properties` and a `required` list"
        raise InvalidRequestError(message, param=param)
    for key, each in properties.items():
        path = f"{param}.properties.{key}"
        properties[key] = with_grammar_as_pattern(each, path, strict=bool(function.strict))
    # JSON Schema allows unlisted keys by default, but the function would not accept them.
    is_basic = "properties" in schema and constraints(schema).keys() <= _BASIC_KEYWORDS
    if is_basic and not why_not_separable(schema):
        return schema | {"additionalProperties": False}
    return schema


def why_not_separable(schema: Schema) -> str | None:
    """Return what prevents a separate grammar rule for each argument, or None if nothing does."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    other_keywords = constraints(schema).keys() - _BASIC_KEYWORDS - {"additionalProperties"}
    obstacles = [
        *(f"`{key}`" for key in other_keywords),
        *(f"the unlisted {k!r:.80}" for k in required if properties.get(str(k), False) is False),
        *(f"the key {key!r:.80}" for key in properties if not re.fullmatch(ARGUMENT_KEY, key)),
        *(f"{key!r}" for key, each in properties.items() if not isinstance(each, dict | bool)),
        *(
            [f"over {MAX_TRACKED_KEYS} required arguments"]
            if len(required) > MAX_TRACKED_KEYS
            else []
        ),
    ]
    return obstacles[0] if obstacles else None


def calls_source(
    tool_set: ToolSet, params: dict[str, str], *, escapes_unicode: bool
) -> GrammarSource:
    """Return the grammar of these tools' calls. `params` has each schema's path in the request."""
    syntax, writer = tool_set.syntax, _LarkWriter(tool_set, escapes_unicode)
    first_calls, later_calls = [], []
    for at, (name, schema) in enumerate(tool_set.schemas.items()):
        arguments = writer.arguments(name, schema, params[name])
        writer.add(f"rest{at}: {arguments} {_lexeme(tool_set.tail, name=name)}")
        first_calls.append(f"{_lexeme(f' {syntax.opening} {tool_set.head}', name=name)} rest{at}")
        later_calls.append(f"{_lexeme(f' {syntax.separator} {tool_set.head}', name=name)} rest{at}")
    start = f"({' | '.join(first_calls)})"
    start += f" ({' | '.join(later_calls)})*" if tool_set.parallel else ""
    if syntax.closing:
        start += _lexeme(f" {syntax.closing}")
    elif tool_set.parallel:  # Allow trailing whitespace, or a newline would force another call.
        start += r" /[ \t\r\n]{1,8}/?"
    lark = {"lark_grammar": "\n".join([f"start: {start}", *writer.rules])}
    schemas = {params[name]: schema for name, schema in tool_set.schemas.items()}
    return GrammarSource.of([lark, *writer.schemas.values()], "tools", schemas)


class _LarkWriter:
    """Collects the Lark rules and JSON subgrammars for the arguments of a set of tools."""

    def __init__(self, tool_set: ToolSet, escapes_unicode: bool) -> None:
        self._tool_set, self._escapes_unicode = tool_set, escapes_unicode
        self.rules: list[str] = []
        self.schemas: dict[str, Schema] = {}
        self._size = 0
        self._terminal_names: dict[str, str] = {}
        self._root: Schema = {}
        """The schema of the function whose rules are being generated."""
        self._json_names: dict[str, str] = {}
        self._value_names: dict[tuple[str, str], str] = {}
        self._pending_rules: list[tuple[str, Callable[[], Iterator[str]]]] = []
        self._style = tool_set.syntax.literals or LiteralStyle()
        """The style of literals. Between tags, they are Python's."""

    def add(self, rule: str) -> None:
        self.rules.append(rule)
        self._add_size(rule)

    def _add_size(self, text: str) -> None:
        self._size += len(text)
        check_size(self._size, "tools", 2 * MAX_BYTES)

    def _terminal(self, definition: str) -> str:
        if definition not in self._terminal_names:
            self._terminal_names[definition] = f"TEXT{len(self._terminal_names)}"
            self.add(f"{self._terminal_names[definition]}: {definition}")
        return self._terminal_names[definition]

    def arguments(self, name: str, schema: Schema, param: str) -> str:
        """Return the Lark expression for one function's arguments."""
        self._root, self._json_names, self._value_names = schema, {}, {}
        syntax, obstacle = self._tool_set.syntax, why_not_separable(schema)
        if syntax.has_json_arguments:
            return self._json_arguments(schema, obstacle)
        if obstacle:
            message = (
                f"`{param}` cannot be enforced: this model's call syntax cannot hold {obstacle}"
            )
            raise InvalidRequestError(message, param=param)
        if tags := syntax.tags:
            expression = self._tagged_members(schema, tags, partial(self._tagged_argument, name))
        else:
            style = self._style
            expression = self._literal_object(schema, style.brackets, style.assignment, bare=True)
        # Not recursive, since a schema can be cyclic or very deep.
        while self._pending_rules:
            rule, forms = self._pending_rules.pop()
            self.add(f"{rule}: {' | '.join(forms())}")
        return expression

    def _json_arguments(self, schema: Schema, obstacle: str | None) -> str:
        properties = _properties(schema)
        allows_unlisted = schema.get("additionalProperties") is not False
        if obstacle or allows_unlisted or len(properties) > MAX_TRACKED_KEYS:
            return self._json_rule(schema)
        expressions = {
            key: f"/{literal(json.dumps(key, ensure_ascii=False))}: ?/ {self._json_rule(each)}"
            for key, each in properties
        }
        if self._tool_set.syntax.indented:
            members = self._in_any_order(expressions, schema, f"/,(?:{INDENT})?/")
            return f"/\\{{(?:{INDENT})?/ {members} /(?:{INDENT})?\\}}/"
        return f'"{{" {self._in_any_order(expressions, schema, "/, ?/")} "}}"'

    def _tagged_members(
        self,
        schema: Schema,
        tags: ArgumentTags,
        member: Callable[[ArgumentTags, str | None, Any, Callable[[str], str]], str],
    ) -> str:
        """Return the expression for an object's members, each of which is between tags.

        `member` is given a key (None for an unlisted one), its schema, and a function that returns
        the opening tag for a type label.
        """

        def opening_tag(key: str | None, label: str) -> str:
            if key is not None:
                return _lexeme(f" {tags.key}", key=key, type=label)
            before, after = (_lexeme(each, type=label) for each in f" {tags.key}".split("$key", 1))
            any_key = f"/{ARGUMENT_KEY}/ & /{tags.key_start}.*/{_not_listed(schema)}"
            return self._terminal(f"{before} ({any_key}) {after}")

        expressions = {
            key: member(tags, key, each, partial(opening_tag, key))
            for key, each in _properties(schema)
        }
        unlisted = None
        if (additional := _unlisted_schema(schema)) is not False:
            unlisted = member(tags, None, additional, partial(opening_tag, None))
        return self._in_any_order(expressions, schema, "", unlisted)

    def _tagged_argument(
        self,
        name: str,
        tags: ArgumentTags,
        key: str | None,
        schema: Any,
        opening_tag: Callable[[str], str],
    ) -> str:
        value = self._tool_set.tagged_value(name, key)
        if tags.item_key:
            return self._nested_member(tags, key, schema, opening_tag)
        if not tags.type_labels:
            return f"{opening_tag('')} {self._tagged_value(value, schema, tags, key)}"
        alternatives = []
        for label in dict.fromkeys(label for _, label in tags.type_labels):
            labelled = value.with_label(label, tags)
            if labelled.options or not (value.options or ("string", label) in tags.type_labels):
                allowed = {"anyOf": labelled.options} if labelled.options else schema
                written = self._tagged_value(labelled, allowed, tags, key)
                alternatives.append(f"{opening_tag(label)} {written}")
        return f"({' | '.join(alternatives)})"

    def _nested_member(
        self, tags: ArgumentTags, key: str | None, schema: Any, opening_tag: Callable[[str], str]
    ) -> str:
        end = _end_pattern(tags, key)
        rule = self._value_rule(schema, end, partial(self._nested_forms, schema, tags, end))
        return f"{opening_tag('')} {rule}"

    def _nested_forms(self, schema: Any, tags: ArgumentTags, end: str) -> Iterator[str]:
        """Yield the forms of a value and its closing tag, where containers are nested tags."""
        value = TaggedValue.of(schema, self._root, frozenset())
        closing, as_json = f"/(?:{literal(tags.pad)})?{end}/", []
        any_tag = pattern(tags.key.partition("$key")[0]) + "|" + _end_pattern(tags, None)
        for option in value.options:
            if option["type"] == "string":
                text = f"{_string_terminal(option)} & {_without(any_tag)}"
                yield self._terminal(f"({text}) {closing}")
            elif option["type"] == "null" and not value.strings:
                yield f'"null"? {closing}'
            elif option["type"] == "array" and (bounds := _array_bounds(option)):
                item = self._nested_member(
                    tags,
                    tags.item_key,
                    option.get("items", True),
                    lambda _: _lexeme(f" {tags.key}", key=str(tags.item_key)),
                )
                yield f"{_repeated(f'({item})', '', *bounds)} {closing}"
            elif _is_separable_object(option):
                yield f"{self._tagged_members(option, tags, self._nested_member)} {closing}"
            else:
                as_json.append(option)
        if as_json or not value.options:
            yield f"{self._json_rule({'anyOf': as_json} if as_json else schema)} {closing}"

    def _in_any_order(
        self, expressions: dict[str, str], schema: Schema, comma: str, unlisted: str | None = None
    ) -> str:
        """Return a rule that accepts the arguments in any order.

        With a fixed order, a model that skips an argument could never go back to it. The rule's
        parameter has one bit for each argument that has been given.
        """
        required = set(schema.get("required", []))
        rule = f"given{len(self.rules)}"
        keys = sorted(expressions, key=lambda key: key not in required)
        tracked = [expressions[key] for key in keys[:MAX_TRACKED_KEYS]]
        untracked = [expressions[key] for key in keys[MAX_TRACKED_KEYS:]]
        untracked += [unlisted] if unlisted else []
        alternatives = [
            f"{each} {rule}_more::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(tracked)
        ]
        alternatives += [f"{alternative} {rule}_more::_" for alternative in untracked]
        if not alternatives:
            return ""
        more_arguments = f"{comma} {rule}::_"
        more_arguments += "" if untracked else f" %if not(is_ones([0:{len(keys)}]))"
        no_more = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self.add(f"{rule}::_ : {' | '.join(alternatives)}")
        self.add(f"{rule}_more::_ : {more_arguments} | {no_more}")
        self.add(f"{rule}_all: {rule}::0x0")
        return f"{rule}_all" if required else f"{rule}_all?"

    def _json_rule(self, schema: Any) -> str:
        """Return a reference to the JSON subgrammar of a schema, which is added only once."""
        given = schema if isinstance(schema, dict) else {}
        if (key := repr(constraints(given))) not in self._json_names:
            standalone = standalone_schema(
                given if given is self._root else constraints(given), self._root
            )
            standalone = {
                k: value for k, value in standalone.items() if k not in ("description", "title")
            }
            if self._tool_set.syntax.sorted_keys:  # llguidance keeps the order of `properties`.
                standalone = msgspec.json.decode(msgspec.json.encode(standalone, order="sorted"))
            if (text := repr(standalone)) not in self.schemas:
                self._add_size(text)
                grammar = arguments_grammar(
                    standalone,
                    escapes_unicode=self._escapes_unicode,
                    indented=self._tool_set.syntax.indented,
                )
                self.schemas[text] = {"name": f"json{len(self.schemas)}"} | grammar
            self._json_names[key] = f"@{self.schemas[text]['name']}"
        return self._json_names[key]

    def _tagged_value(
        self, value: TaggedValue, schema: Any, tags: ArgumentTags, key: str | None
    ) -> str:
        """Return the expression for one tagged value and its closing tag."""
        pad, end = literal(tags.pad), _end_pattern(tags, key)
        texts, alternatives = [_string_terminal(each) for each in value.strings], []
        if texts and tags.wrapper:
            start, stop = map(literal, tags.wrapper)
            text = f"({' | '.join(texts)})"
            wrapped = f"/{start}/ ({text} & {_without(stop + end)}) /{stop}(?:{pad})?{end}/"
            alternatives.append(self._terminal(wrapped))
            texts = [f"{text} & ~(/{start}/ {_ANY_BYTES})"]
        if texts and value.brackets:
            opening = any_of([*value.brackets.decode()])
            texts = [f"({' | '.join(texts)}) & ~(/{opening}/ {_ANY_BYTES})"]
        if value.constants:
            texts.append(f"/{any_of([*map(bytes.decode, value.constants)])}/")
        if texts:
            text = f"({' | '.join(texts)}) & {_without(end)}"
            # The padding is optional, unless the value's last character would be mistaken for it.
            padded = f"({text}) /{pad}/ | ({text} & ~/(?s:.*){pad}/)" if pad else text
            alternatives.append(self._terminal(f"({padded}) /{end}/"))
        others = [each for each in value.non_strings if each["type"] not in ("null", "boolean")]
        if not value.options or (others and (value.brackets or not value.allows_any_string)):
            rest = {"anyOf": others} if value.strings else schema
            forms = [self._json_rule(rest)]
            if value.python_types & {"array", "object"} & {each["type"] for each in others}:
                forms.append(self._literal_rule(rest))
            alternatives.append(f"({' | '.join(forms)}) /(?:{pad})?{end}/")
        return f"({' | '.join(alternatives)})"

    def _value_rule(self, schema: Any, variant: str, forms: Callable[[], Iterator[str]]) -> str:
        """Return the name of a rule for a value, whose alternatives are generated later."""
        if (key := (repr(constraints(schema)), variant)) not in self._value_names:
            self._value_names[key] = f"value{len(self.rules)}_{len(self._value_names)}"
            self._pending_rules.append((self._value_names[key], forms))
        return self._value_names[key]

    def _literal_rule(self, schema: Any) -> str:
        return self._value_rule(schema, "", partial(self._literal_forms, schema))

    def _literal_forms(self, schema: Any) -> Iterator[str]:
        """Yield a value's literal forms. Types that have none here, such as numbers, use JSON."""
        value = TaggedValue.of(schema, self._root, frozenset({"boolean", "null"}))
        if value.constants:
            yield f"/{any_of([*map(bytes.decode, value.constants)])}/"
        as_json = []
        for option in value.options:
            if option["type"] == "array" and (bounds := _array_bounds(option)):
                item = self._literal_rule(option.get("items", True))
                yield f'"[" {_repeated(item, "/, ?/", *bounds)} "]"'
            elif _is_separable_object(option):
                yield self._literal_object(option, "{}", ":", bare=self._style.bare_keys)
            elif option["type"] == "string" and (quote := literal(self._style.raw_quote)):
                text = f"{_string_terminal(option)} & {_without(quote)}"
                yield self._terminal(f"/{quote}/ ({text}) /{quote}/")
            elif option["type"] not in ("boolean", "null"):
                as_json.append(option)
                if option["type"] == "string":
                    plain = f"{_string_terminal(option)} & /[^'\\\\\\x00-\\x1F]*/"
                    text = plain if len(option) > 1 else f"/{_PYTHON_TEXT}/"
                    yield self._terminal(f'"\'" ({text}) "\'"')
        if as_json or not value.options:
            yield self._json_rule({"anyOf": as_json} if as_json else schema)

    def _literal_object(self, schema: Schema, brackets: str, assignment: str, *, bare: bool) -> str:
        """Return the expression for a call's literal arguments, or for an object among them."""
        # Between tags, an object with double quotes is left to the JSON rule beside this one.
        allows_json_keys = not self._tool_set.syntax.tags

        def spellings(key: str) -> list[str]:
            if bare and re.fullmatch(_BARE_KEY, key):
                return [key]
            return [repr(key), *[json.dumps(key, ensure_ascii=False)] * allows_json_keys]

        properties, unlisted = _properties(schema), None
        expressions = {
            key: f"/{any_of(spellings(key))}{assignment} ?/ {self._literal_rule(each)}"
            for key, each in properties
        }
        if (additional := _unlisted_schema(schema)) is not False:
            # A listed key must not pass as an unlisted one, so these keys have no escapes.
            quoted = "'[^'\\\\\\x00-\\x1F]*'" if properties else f"'{_PYTHON_TEXT}'"
            keys = f"/{_BARE_KEY if bare else quoted}/"
            keys += f" | /{_JSON_KEY}/" * allows_json_keys
            listed = [q + key + q for key in schema.get("properties", {}) for q in ("", "'", '"')]
            keys = f"({keys}) & ~/{any_of(listed)}/" if listed else keys
            key = self._terminal(f"({keys}) /{assignment} ?/")
            unlisted = f"{key} {self._literal_rule(additional)}"
        members = self._in_any_order(expressions, schema, "/, ?/", unlisted)
        return f"/{literal(brackets[0])} ?/ {members} / ?{literal(brackets[1])}/"


def _array_bounds(option: Schema) -> tuple[int, int | None] | None:
    """Return the limits of an array's length, or None if only the JSON rule can enforce it."""
    min_items, max_items = option.get("minItems", 0), option.get("maxItems")
    is_simple = option.keys() <= {"type", "items", "minItems", "maxItems"}
    valid_bounds = _are_counts(min_items, max_items or 0) and max_items != 0
    if is_simple and valid_bounds and _is_schema(option.get("items", True)):
        return min_items, max_items
    return None


def _repeated(item: str, comma: str, min_items: int, max_items: int | None) -> str:
    more = "" if max_items is None else max_items - 1
    listed = item + f" ({comma} {item}){{{max(min_items - 1, 0)},{more}}}" * (max_items != 1)
    return f"({listed}){'' if min_items else '?'}"


def _is_separable_object(option: Schema) -> bool:
    return (
        option["type"] == "object"
        and isinstance(option.get("properties", {}), dict)
        and isinstance(option.get("required", []), list)
        and isinstance(option.get("additionalProperties", True), dict | bool)
        and not why_not_separable(option)
    )


def _unlisted_schema(schema: Schema) -> Any:
    """Return the schema of the members that `properties` does not list, or False for none."""
    return schema.get("additionalProperties", "properties" not in schema)


def _not_listed(schema: Schema) -> str:
    return f" & ~/{any_of([*schema['properties']])}/" if schema.get("properties") else ""


def _end_pattern(tags: ArgumentTags, key: str | None) -> str:
    return tags.end_pattern(ARGUMENT_KEY if key is None else literal(key))


def _properties(schema: Schema) -> list[tuple[str, Any]]:
    return [(key, each) for key, each in schema.get("properties", {}).items() if each is not False]


def _are_counts(*values: object) -> bool:
    return all(type(each) is int and each >= 0 for each in values)


def _is_schema(value: object) -> bool:
    return value is True or isinstance(value, dict)


def _without(expression: str) -> str:
    """Return the terminal of all texts that do not contain a match of this expression."""
    return f"~(/(?s:.*)(?:{expression})/ {_ANY_BYTES})"


def _string_terminal(string: Schema) -> str:
    return f"({' & '.join(f'/{each}/' for each in string_patterns(string) or ())})"


def _lexeme(notation: str, **values: str) -> str:
    expression = pattern(
        re.sub(r"(?<!\\) +", " ", notation), **{k: literal(v) for k, v in values.items()}
    )
    return f" /{expression}/" if expression else ""
