"""Generates the Lark grammar of an answer's tool calls, from the first call to the end."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stoker_engine.grammar.schema_rewrites import rewrite_for_llguidance, standalone_schema
from stoker_engine.grammar.sources import MAX_BYTES, GrammarSource, arguments_grammar, check_size
from stoker_engine.parsing.json_schema import constraints, normalise_schema
from stoker_engine.parsing.syntax import ArgumentTags, any_of, literal, pattern
from stoker_engine.parsing.tagged_values import TaggedValue, string_patterns
from stoker_engine.parsing.tool_parser import ARGUMENT_KEY, ToolSet
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, Schema

MAX_TRACKED_KEYS = 64
"""A parametric rule in llguidance has this many bits. Each records that one argument was given."""

_BASIC_KEYWORDS = {"type", "properties", "required"}
_PYTHON_TEXT = r"(?:[^'\\\x00-\x1F]|\\[\\'nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*"


def arguments_schema(function: Function, param: str) -> Schema:
    """Validate a function's parameters, and return the schema that its arguments must match."""
    schema: Schema = {"type": "object"}
    schema |= rewrite_for_llguidance(normalise_schema(function.parameters or {"properties": {}}))
    properties, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(properties, dict) and isinstance(required, list)
    if schema["type"] != "object" or not well_formed:
        message = f"`{param}` must be an object's schema, with `properties` and a `required` list"
        raise InvalidRequestError(message, param=param)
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
        writer.add(f"rest{at}: {arguments} {_lexeme(tool_set.tail)}")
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
        self._python_names: dict[str, str] = {}
        self._pending_python_rules: list[tuple[str, Any]] = []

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
        self._root, self._json_names, self._python_names = schema, {}, {}
        tags, obstacle = self._tool_set.syntax.tags, why_not_separable(schema)
        properties = _properties(schema)
        if tags and obstacle:
            message = (
                f"`{param}` cannot be enforced: this model's call syntax cannot hold {obstacle}"
            )
            raise InvalidRequestError(message, param=param)
        if tags:
            return self._tagged_arguments(name, schema, tags)
        allows_unlisted = schema.get("additionalProperties") is not False
        if obstacle or allows_unlisted or len(properties) > MAX_TRACKED_KEYS:
            return self._json_rule(schema)
        expressions = {
            key: f"/{literal(json.dumps(key, ensure_ascii=False))}: ?/ {self._json_rule(each)}"
            for key, each in properties
        }
        return f'"{{" {self._in_any_order(expressions, schema, "/, ?/")} "}}"'

    def _tagged_arguments(self, name: str, schema: Schema, tags: ArgumentTags) -> str:
        def value(key: str | None, given: Any) -> str:
            return self._tagged_value(self._tool_set.tagged_value(name, key), given, tags)

        expressions = {
            key: f"{_lexeme(f' {tags.key}', key=key)} {value(key, each)}"
            for key, each in _properties(schema)
        }
        unlisted = None
        additional = schema.get("additionalProperties", "properties" not in schema)
        if additional is not False:
            before, after = map(_lexeme, f" {tags.key}".split("$key"))
            not_listed = (
                f" & ~/{any_of([*schema['properties']])}/" if schema.get("properties") else ""
            )
            unlisted_key = self._terminal(f"{before} (/{ARGUMENT_KEY}/{not_listed}) {after}")
            unlisted = f"{unlisted_key} {value(None, additional)}"
        # Not recursive, since a schema can be cyclic or very deep.
        while self._pending_python_rules:
            rule, part = self._pending_python_rules.pop()
            self.add(f"{rule}: {' | '.join(self._python_forms(part))}")
        return self._in_any_order(expressions, schema, "", unlisted)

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
            if (text := repr(standalone)) not in self.schemas:
                self._add_size(text)
                grammar = arguments_grammar(standalone, escapes_unicode=self._escapes_unicode)
                self.schemas[text] = {"name": f"json{len(self.schemas)}"} | grammar
            self._json_names[key] = f"@{self.schemas[text]['name']}"
        return self._json_names[key]

    def _tagged_value(self, value: TaggedValue, schema: Any, tags: ArgumentTags) -> str:
        """Return the expression for one tagged value and its closing tag."""
        pad, end = literal(tags.pad), literal(tags.end)
        texts = [_string_terminal(each) for each in value.strings]
        if texts and value.brackets:
            opening = any_of([*value.brackets.decode()])
            texts = [f"({' | '.join(texts)}) & ~/{opening}(?s:.*)/"]
        if value.constants:
            texts.append(f"/{any_of([*map(bytes.decode, value.constants)])}/")
        alternatives = []
        if texts:
            text = f"({' | '.join(texts)}) & ~/(?s:.*){end}(?s:.*)/"
            # The padding is optional, unless the value's last character would be mistaken for it.
            padded = f"({text}) /{pad}/ | ({text} & ~/(?s:.*){pad}/)" if pad else text
            alternatives.append(self._terminal(f"({padded}) /{end}/"))
        others = [each for each in value.non_strings if each["type"] not in ("null", "boolean")]
        if not value.options or (others and (value.brackets or not value.allows_any_string)):
            rest = {"anyOf": others} if value.strings else schema
            forms = [self._json_rule(rest)]
            if value.python_types & {"array", "object"} & {each["type"] for each in others}:
                forms.append(self._python_rule(rest))
            alternatives.append(f"({' | '.join(forms)}) /(?:{pad})?{end}/")
        return f"({' | '.join(alternatives)})"

    def _python_rule(self, schema: Any) -> str:
        """Return the name of the rule for a value as Python's `repr` writes it."""
        if (key := repr(constraints(schema))) not in self._python_names:
            self._python_names[key] = f"python{len(self.rules)}_{len(self._python_names)}"
            self._pending_python_rules.append((self._python_names[key], schema))
        return self._python_names[key]

    def _python_forms(self, schema: Any) -> Iterator[str]:
        """Yield a value's Python forms. Types that have none here, such as numbers, use JSON."""
        value = TaggedValue.of(schema, self._root, frozenset({"boolean", "null"}))
        if value.constants:
            yield f"/{any_of([*map(bytes.decode, value.constants)])}/"
        as_json = []
        for option in value.options:
            if form := self._python_container(option):
                yield form
                continue
            as_json.append(option)
            if option["type"] == "string":
                plain = f"{_string_terminal(option)} & /[^'\\\\\\x00-\\x1F]*/"
                text = plain if len(option) > 1 else f"/{_PYTHON_TEXT}/"
                yield self._terminal(f'"\'" ({text}) "\'"')
        if as_json or not value.options:
            yield self._json_rule({"anyOf": as_json} if as_json else schema)

    def _python_container(self, option: Schema) -> str | None:
        """Return the expression for a Python list or dict, or None if the schema needs JSON."""
        if option["type"] == "array" and option.keys() <= {"type", "items", "minItems", "maxItems"}:
            min_items, max_items = option.get("minItems", 0), option.get("maxItems")
            items = option.get("items", True)
            valid_bounds = _are_counts(min_items, max_items or 0) and max_items != 0
            if not (valid_bounds and _is_schema(items)):
                return None
            item, more = self._python_rule(items), "" if max_items is None else max_items - 1
            listed = item + f" (/, ?/ {item}){{{max(min_items - 1, 0)},{more}}}" * (max_items != 1)
            return f'"[" ({listed}){"" if min_items else "?"} "]"'
        is_object = isinstance(option.get("properties", {}), dict) and option["type"] == "object"
        well_formed = is_object and isinstance(option.get("required", []), list)
        if not well_formed or why_not_separable(option):
            return None
        if properties := _properties(option):
            expressions = {
                k: f"/{literal(repr(k))}: ?/ {self._python_rule(each)}" for k, each in properties
            }
            return f'"{{" {self._in_any_order(expressions, option, "/, ?/")} "}}"'
        if not _is_schema(values := option.get("additionalProperties", True)):
            return None
        pair = f"/'{_PYTHON_TEXT}': ?/ {self._python_rule(values)}"
        return f'"{{" ({pair} (/, ?/ {pair})*)? "}}"'


def _properties(schema: Schema) -> list[tuple[str, Any]]:
    return [(key, each) for key, each in schema.get("properties", {}).items() if each is not False]


def _are_counts(*values: object) -> bool:
    return all(type(each) is int and each >= 0 for each in values)


def _is_schema(value: object) -> bool:
    return value is True or isinstance(value, dict)


def _string_terminal(string: Schema) -> str:
    return f"({' & '.join(f'/{each}/' for each in string_patterns(string) or ())})"


def _lexeme(notation: str, **values: str) -> str:
    expression = pattern(re.sub(" +", " ", notation), **{k: literal(v) for k, v in values.items()})
    return f" /{expression}/" if expression else ""
