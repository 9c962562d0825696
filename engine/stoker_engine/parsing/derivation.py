"""Derives a model's tool call syntax from sample calls that its chat template has rendered.

The samples have sentinels as names and values, so whatever lies between those is syntax. Comparing
the text before, between and after two items (two calls, or two arguments) shows which part belongs
to each item and which to the list. The result counts only if the parser can read a call with it.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.syntax import (
    AMBIGUOUS_SYNTAXES,
    REASONING_ENDING_TRIGGERS,
    ArgumentTags,
    CallSyntax,
    LiteralStyle,
    ReasoningSyntax,
    pattern,
)
from stoker_engine.parsing.tool_parser import ToolSet

NAME, KEY, VALUE, ANSWER = "probe_name", "probe_key", "PROBE_VALUE", "PROBE_ANSWER"
CALL_IDS = ("PROBEIDAA", "PROBEIDBB")
"""Mistral's templates require an id to have nine letters or digits."""
_SECOND_KEY, _NUMBER = "probe_other", 73519

_MARKER = re.compile(rf"<(?:(?!{NAME})[^<>\s]){{1,48}}>|\[/?\w+\]")
# Texts are compared in these units, so that two different markers have nothing in common.
_UNIT = re.compile(rf"{_MARKER.pattern}|\w+|\S")
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}')
_JSON_PUNCTUATION = re.compile(
    r'(?<=")[:,](?=\s*(?:"|$))|^,(?=\s*")|\{(?=")|\[(?=\{)|(?<=[>\]])\[$|(?<=")\}|^[}\]](?=<)'
)
_VARIABLES = {NAME: "$name", KEY: "$key", CALL_IDS[0]: "$id", "PROBE_TYPE": "$type"}
# Templates write the id that the server assigned. After the name, models often write none.
_OPTIONAL_ID = re.compile(r' , "\w*id" : "\$id"|(?<=\$name)\[\w+\]\$id')
_TYPE_SAMPLES = {
    "string": VALUE,
    "integer": _NUMBER,
    "number": 0.5,
    "boolean": True,
    "null": None,
    "array": [_NUMBER],
    "object": {"a": _NUMBER},
}


@dataclass(frozen=True)
class TemplateSamples:
    """A template's renderings of an assistant's turn. Each starts after the user's question."""

    render_calls: Callable[[list[dict[str, Any]]], str]
    """Renders one call of `NAME` for each set of arguments. It returns "" if the template fails."""
    generation_prompt: str
    answer: str
    """A turn whose content is `ANSWER`."""
    reasoning: ReasoningSyntax | None
    end_tokens: Sequence[str]
    """The texts of the tokens that end generation."""


class _NotDerivableError(Exception):
    """A sample does not have the structure of any supported syntax."""


def derive_call_syntax(samples: TemplateSamples) -> CallSyntax | None:
    """Return the syntax in which a template writes calls, or None if it has no supported one."""
    one_call = samples.render_calls([{KEY: VALUE}])
    for syntax in AMBIGUOUS_SYNTAXES:
        call = syntax.call.replace("$arguments", f'{{ "{KEY}" : "{VALUE}" }}')
        at_start = "^" if syntax.only_at_start else ""
        text = _without_header(one_call, samples)
        if found := re.search(at_start + pattern(f" {syntax.opening} {call}", name=NAME), text):
            return replace(syntax, example=found[0].strip())
    try:
        syntax = _derive(samples)
    except _NotDerivableError:
        return None
    return syntax if _parses_own_sample(syntax, samples) else None


def _derive(samples: TemplateSamples) -> CallSyntax:
    def render(*calls: dict[str, Any]) -> str:
        text = _without_header(samples.render_calls([*calls]), samples)
        return text.replace(CALL_IDS[1], CALL_IDS[0])

    one, two = render({KEY: VALUE}), render({KEY: VALUE}, {KEY: VALUE})
    if "$arguments" in one or "$key" in one:  # These are substituted without regard to escapes.
        raise _NotDerivableError
    tags = literals = None
    if found := _JSON_ARGUMENTS.search(one):
        arguments = _JSON_ARGUMENTS.pattern
    else:
        tags, literals, arguments = _derive_arguments(render)
    before, *between, after = re.split(arguments, _with_indices_as_ids(two, one))
    if len(between) != 1 or _until_end_token(between[0], samples) != between[0]:
        (before, after), between = _split(one, arguments), []
    # Arguments are streamed and constrained, so the function's name has to come first.
    opening, _ = _split(before, NAME, first_only=True)
    if _until_end_token(before, samples) != before:
        raise _NotDerivableError
    head, after = before[len(opening) :], _until_end_token(after, samples)
    turn_end = samples.answer.partition(ANSWER)[2]
    if between:
        tail = after[: _common_prefix(after, between[0])]
        separator = between[0][_common_prefix(between[0], after) :]
        separator = separator[: _common_suffix(separator, head)]
        shared = _common_suffix(opening, separator)
        separator = separator[: _common_suffix(separator, opening)]
        opening, head, closing = opening[:shared], opening[shared:] + head, after[len(tail) :]
        closing = closing[: _common_suffix(closing, turn_end)]
    else:
        tail = after[: _common_suffix(after, turn_end)]
        opening, head, separator, closing = "", before, None, ""
    if tags and not tail.strip():
        raise _NotDerivableError
    triggers = _triggers(before, samples)
    reversed_keys = render({"a": {_SECOND_KEY: 1, KEY: 1}})
    example = _until_end_token(one, samples)
    notation = partial(_notation, json_spacing=not tags)
    # Whitespace before the arguments is kept, because it may be all that ends the name.
    call = f"{notation(head)}{' ' * head[-1:].isspace()}$arguments {notation(tail)}".rstrip()
    return CallSyntax(
        _OPTIONAL_ID.sub(r"(\g<0>;)", call),
        opening=notation(opening),
        separator=separator and notation(separator),
        closing=notation(closing),
        tags=tags,
        literals=literals,
        indented=bool(found and "\n" in found[0]),
        sorted_keys=bool(re.search(f"{KEY}.*{_SECOND_KEY}", reversed_keys, re.DOTALL)),
        only_at_start=not triggers and bool(re.match(rf'[\s\[{{]*("|{NAME})', before)),
        allowed_in_reasoning=any(each in REASONING_ENDING_TRIGGERS for each in triggers),
        triggers=triggers,
        example=example[: _common_suffix(example, turn_end) if example == one else None].strip(),
    )


def _derive_arguments(
    render: Callable[[dict[str, Any]], str],
) -> tuple[ArgumentTags | None, LiteralStyle | None, str]:
    """Derive a syntax other than JSON. Also return a pattern for the arguments `{KEY: VALUE}`."""

    def around(value: object) -> list[str]:
        """Return the texts before and after the first key, between the two, and after the last."""
        text = render({KEY: value, _SECOND_KEY: value})
        first, second, last = _split(text, re.escape(str(value)), count=2)
        before, assignment = _split(first, KEY, first_only=True)
        between, _ = _split(second, _SECOND_KEY, first_only=True)
        return [before, assignment, between, last.replace(_SECOND_KEY, KEY)]

    before, assignment, between, after = around(_NUMBER)
    _, string_assignment, string_between, _ = around(VALUE)
    quote = string_between.removesuffix(between)
    brackets = before.rstrip()[-1:] + after.lstrip()[:1]
    if between.strip() == "," and assignment.strip() in ("=", ":") and brackets in ("()", "{}"):
        if not quote or string_assignment != assignment + quote:
            raise _NotDerivableError
        is_python = quote in ("'", '"')
        style = LiteralStyle(
            brackets,
            assignment.strip(),
            raw_quote="" if is_python else quote,
            bare_keys=bool(re.search(rf"\{{\s*{_SECOND_KEY}", render({KEY: {_SECOND_KEY: 1}}))),
            unescaped_quote=quote if is_python and "a\\b" in render({KEY: "a\\b"}) else "",
        )
        written = re.escape(f"{KEY}{string_assignment}{VALUE}{quote}")
        return None, style, rf"\{brackets[0]}\s*{written}\s*\{brackets[1]}"

    key_start = before[_common_suffix(before, between) :].lstrip()
    closing = between[: _common_suffix(between, before)].rstrip()
    end = closing.lstrip()
    if not (key_start and end and after.startswith(closing)) or quote not in ("", '"'):
        raise _NotDerivableError
    tags = ArgumentTags(
        _key_notation(key_start + KEY + assignment),
        end.replace(KEY, "$key"),
        pad=closing.removesuffix(end),
        json_strings=bool(quote),
    )
    if string_assignment != assignment + quote:
        tags = _with_type_labels(tags, key_start, assignment, string_assignment, render)
    elif not quote:
        _, markup_assignment, markup_between, _ = around(f"{VALUE}<&\n{VALUE}")
        wrapper = markup_assignment.removeprefix(assignment), markup_between.removesuffix(between)
        tags = replace(tags, wrapper=wrapper if all(wrapper) else None)
    item = rf"{re.escape(KEY + assignment)}\s*{re.escape(key_start)}(\w+){re.escape(assignment)}"
    if found := re.search(item, render({KEY: [_NUMBER]})):
        tags = replace(tags, item_key=found[1])
    return tags, None, re.escape(f"{key_start}{KEY}{string_assignment}{VALUE}{quote}{closing}")


def _with_type_labels(
    tags: ArgumentTags,
    key_start: str,
    number_assignment: str,
    string_assignment: str,
    render: Callable[[dict[str, Any]], str],
) -> ArgumentTags:
    """Read the labels of a tag that states its value's type, such as `string="true"`."""
    before = string_assignment[: _common_prefix(string_assignment, number_assignment)]
    after = string_assignment[_common_suffix(string_assignment, number_assignment) :]
    label = re.compile(rf"{re.escape(KEY + before)}(\s*\w*){re.escape(after)}")
    labels = []
    for kind, value in _TYPE_SAMPLES.items():
        if not (found := label.search(render({KEY: value}))):
            raise _NotDerivableError
        labels.append((kind, found[1]))
    key = _key_notation(f"{key_start}{KEY}{before}PROBE_TYPE{after}")
    return replace(tags, key=key, type_labels=tuple(labels))


def _parses_own_sample(syntax: CallSyntax, samples: TemplateSamples) -> bool:
    """Whether a call survives rendering and parsing. It fails for an unknown escaping scheme."""
    arguments = {KEY: 'a <b> & "c"', _SECOND_KEY: [_NUMBER]}
    types = {KEY: {"type": "string"}, _SECOND_KEY: {"type": "array", "items": {"type": "integer"}}}
    tool_set = ToolSet(syntax, {NAME: {"properties": types}}, parallel=False)
    text = _without_header(samples.render_calls([syntax.template_arguments(arguments)]), samples)
    calls = OutputParser(ParserState.ANSWERING, None, tool_set).feed(text.encode()).calls
    try:
        return [json.loads(each) for _, each in calls] == [arguments]
    except ValueError:
        return False


def _without_header(turn: str, samples: TemplateSamples) -> str:
    """Remove the start of a turn: the role's header, and any empty reasoning or content."""
    shared = turn[: _common_prefix(turn, samples.answer)]
    marker_ends = [found.end() for found in _MARKER.finditer(shared)]
    turn = turn[max([_common_prefix(turn, samples.generation_prompt), *marker_ends]) :]
    markers = samples.reasoning.markers if samples.reasoning else []
    while marker := next((each for each in markers if turn.lstrip().startswith(each)), None):
        turn = turn.lstrip().removeprefix(marker)
    return turn


def _until_end_token(text: str, samples: TemplateSamples) -> str:
    for token in filter(None, samples.end_tokens):
        text = text.partition(token)[0]
    return text


def _with_indices_as_ids(two_calls: str, one_call: str) -> str:
    """Replace the numbers that count the calls with an id's sentinel."""
    number = re.compile(r"\d{1,9}")
    second = {*map(int, number.findall(two_calls))} - {*map(int, number.findall(one_call))}
    indices = second | {each - 1 for each in second}

    def as_id(found: re.Match[str]) -> str:
        return CALL_IDS[0] if found[0].isdecimal() and int(found[0]) in indices else found[0]

    return re.sub(f"{_MARKER.pattern}|{number.pattern}", as_id, two_calls)


def _triggers(before_arguments: str, samples: TemplateSamples) -> tuple[str, ...]:
    """Return the shortest text that has a marker and that only a call contains."""
    ordinary = samples.answer + "".join(samples.reasoning.markers if samples.reasoning else ())
    # A model that may not write the outer marker sometimes starts with the inner tag.
    name_tag = re.findall(rf"""(<\w+(?:[= ]| \w+=["'])){NAME}""", before_arguments)
    for run in map(str.strip, re.split(f"{NAME}|{CALL_IDS[0]}", before_arguments)):
        for unit in _UNIT.finditer(run):
            if _MARKER.search(text := run[: unit.end()]) and text not in ordinary:
                return (text, *name_tag)
    return tuple(name_tag)


def _split(text: str, separator: str, count: int = 1, *, first_only: bool = False) -> list[str]:
    """Split a text at a pattern that must occur exactly `count` times, or at its first match."""
    parts = re.split(separator, text, maxsplit=int(first_only))
    if len(parts) != count + 1:
        raise _NotDerivableError
    return parts


def _common_prefix(text: str, other: str) -> int:
    """Return where, in `text`, the start that it shares with `other` ends. Spacing may differ."""
    end = 0
    for unit, other_unit in zip(_UNIT.finditer(text), _UNIT.finditer(other), strict=False):
        if unit[0] != other_unit[0]:
            break
        end = unit.end()
    return end


def _common_suffix(text: str, other: str) -> int:
    """Return where, in `text`, the end that it shares with `other` starts. Spacing may differ."""
    start = len(text)
    units, other_units = ([*_UNIT.finditer(each)][::-1] for each in (text, other))
    for unit, other_unit in zip(units, other_units, strict=False):
        if unit[0] != other_unit[0]:
            break
        start = unit.start()
    return start


def _notation(text: str, *, json_spacing: bool = False) -> str:
    """Translate a part of a sample to the notation, in which all of its whitespace is optional.

    `json_spacing` also allows whitespace around the punctuation of any JSON in it.
    """
    text = re.sub(r"[\\();$]", r"\\\g<0>", text.strip())
    if json_spacing:
        text = _JSON_PUNCTUATION.sub(r" \g<0> ", text)
    for sentinel, variable in _VARIABLES.items():
        text = text.replace(sentinel, variable)
    return " ".join(text.split())


def _key_notation(text: str) -> str:
    """Translate an argument's opening tag. Its final spacing is exact, since a value follows."""
    tag = text.rstrip()
    return _notation(tag) + text[len(tag) :].replace(" ", "\\ ")
