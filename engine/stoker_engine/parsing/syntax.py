"""Describes how models write tool calls and reasoning.

A model's call syntax is derived from its chat template. Only those that cannot be are listed here.

Tool calls are described in a small notation, which `pattern` turns into regular expressions that
both Python and llguidance accept. Text is literal, except that a space is optional whitespace,
`(a;b)` is either `a` or `b`, `$id` is an id that the model invents, and a backslash makes the next
character literal. The caller substitutes `$name`, `$key`, `$type` and `$arguments`.
"""

import json
import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ArgumentTags:
    """The XML-like tags around each argument. Strings are unquoted, and other values are JSON."""

    key: str
    """The opening tag, in the notation."""
    end: str
    """The closing tag. It is literal text, except for `$key`."""
    pad: str = ""
    """Padding between a value and `end`, which is not part of the value."""
    type_labels: tuple[tuple[str, str], ...] = ()
    """Pairs of a JSON type and what `$type` is for it, if the opening tag states the type."""
    wrapper: tuple[str, str] | None = None
    """The markers that may enclose a string that contains markup, as CDATA does in XML."""
    item_key: str | None = None
    """The key of an array's items, if arrays and objects are nested tags instead of JSON."""
    json_strings: bool = False
    """Whether strings are JSON too."""

    @property
    def key_start(self) -> str:
        """The pattern of a key's first character. With nested tags, a slash starts an end tag."""
        return r'[^<>"\n\/]' if self.item_key else r'[^<>"\n]'

    def end_pattern(self, key_pattern: str) -> str:
        return key_pattern.join(map(literal, self.end.split("$key")))


@dataclass(frozen=True)
class LiteralStyle:
    """Arguments that are literals with unquoted keys, as in `(a='x')` or `{a:<|"|>x<|"|>}`."""

    brackets: str = "()"
    assignment: str = "="
    raw_quote: str = ""
    """The marker around a string that has no escapes. Without one, strings are as in Python."""
    bare_keys: bool = False
    """Whether the keys of nested objects are unquoted too."""
    unescaped_quote: str = ""
    """The quote that the template puts around a string argument without escaping the string."""


@dataclass(frozen=True)
class CallSyntax:
    """How a model writes tool calls. Arguments are JSON, unless `tags` or `literals` is set."""

    call: str
    opening: str = ""
    separator: str | None = ""
    """The text between two calls. None means that an answer can have only one call."""
    closing: str = ""
    tags: ArgumentTags | None = None
    literals: LiteralStyle | None = None
    indented: bool = False
    """Whether JSON arguments are spread over several lines."""
    sorted_keys: bool = False
    """Whether the keys of JSON objects are in alphabetical order, instead of the schema's."""
    only_at_start: bool = False
    """Whether a call can only start the answer, because no marker distinguishes it from text."""
    allowed_in_reasoning: bool = False
    """Whether a call inside the reasoning counts at once, and ends the reasoning."""
    triggers: tuple[str, ...] = ()
    """The strings that start a tool call, which `tool_choice="none"` bans."""
    example: str = ""
    """One call as the template writes it, with sentinels as its name, key and value."""

    @property
    def has_json_arguments(self) -> bool:
        return not (self.tags or self.literals)

    @property
    def markers(self) -> list[str]:
        """Texts that contain every special token of the syntax."""
        parts = [self.opening, self.call, self.separator or "", self.closing, self.example]
        return [*parts, *self.tags.wrapper] if self.tags and self.tags.wrapper else parts

    def template_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Escape the strings that the template only quotes, so that it writes valid literals."""
        if not (self.literals and (quote := self.literals.unescaped_quote)):
            return arguments
        escapes = {code: json.dumps(chr(code))[1:-1] for code in (*range(32), ord("\\"))}
        escapes[ord(quote)] = f"\\{quote}"
        return {k: v.translate(escapes) if isinstance(v, str) else v for k, v in arguments.items()}


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers around a model family's reasoning."""

    open: str
    close: str
    answer_prefix: str = ""
    """The marker that introduces the content, if there is one."""
    ignored_markers: tuple[str, ...] = ()
    """Other markers that may appear in the answer, and are dropped from its text."""

    @property
    def markers(self) -> list[str]:
        markers = (self.open, self.close, self.answer_prefix, *self.ignored_markers)
        return [each for each in markers if each]


_CHANNEL = "<|channel|>(commentary;analysis)"

HERMES = CallSyntax(
    '<tool_call> { "name" : "$name" , "arguments" : $arguments } </tool_call>',
    triggers=("<tool_call>",),
)
"""The syntax that the generic tool prompt asks for."""
LLAMA_3 = CallSyntax(
    '{ ("type" : "function" , ;)"name" : "$name" , "parameters" : $arguments }',
    opening="(<|python_tag|>;)",
    separator=None,
    only_at_start=True,
    triggers=("<|python_tag|>",),
)
HARMONY = CallSyntax(
    f"(to=functions.$name{_CHANNEL};{_CHANNEL} to=functions.$name)"
    " (<|constrain|> ;)(json;code;)<|message|>$arguments",
    separator=None,
    triggers=(
        "to=functions",
        "<|channel|>commentary to",
        "<|channel|>analysis to",
        "<|start|>assistant to",
    ),
)
AMBIGUOUS_SYNTAXES = (LLAMA_3, HARMONY)
"""The syntaxes in which models write a call in several forms, of which a template shows one."""
REASONING_ENDING_TRIGGERS = ("<|tool_calls_section_begin|>", "<|tool_call>")
"""Kimi K2 and Gemma 4 start calls without closing their reasoning, which no template shows."""

THINK = ReasoningSyntax("<think>", "</think>")
REASONING_SYNTAXES = (
    ReasoningSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_prefix="<|channel|>final<|message|>",
        ignored_markers=(
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|end|><|start|>assistant",
        ),
    ),
    ReasoningSyntax(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_prefix="<|open|>response<|sep|>",
        ignored_markers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ReasoningSyntax(
        "<|content_thinking|>",
        "<|end_message|>",
        answer_prefix="<|content_text|>",
        ignored_markers=("<|end_message|>", "<|message_model|>"),
    ),
    ReasoningSyntax(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        answer_prefix="to=user<|message|>",
        ignored_markers=("<|eom|><|start|>assistant",),
    ),
    ReasoningSyntax("<|channel>thought", "<channel|>"),
    # Gemma 4's template has this opening marker too, so Gemma's own syntax must come first.
    ReasoningSyntax(
        "<|think|>",
        "<|end|><|begin|>assistant",
        answer_prefix="<|content|>",
        ignored_markers=("<|end|><|begin|>assistant",),
    ),
    ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningSyntax("<seed:think>", "</seed:think>"),
    ReasoningSyntax("<mm:think>", "</mm:think>"),
    ReasoningSyntax("<ifm|think>", "</ifm|think>"),
    ReasoningSyntax("<think:opensource>", "</think:opensource>"),
    ReasoningSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningSyntax("[THINK]", "[/THINK]"),
    THINK,
)


_ID = "[A-Za-z0-9_-]{1,48}"
_NOTATION = {" ": r"[ \t\r\n]{0,12}", "(": "(?:", ";": "|", ")": ")", "$id": _ID}
_SYMBOL = re.compile(r"\$(?:id|name|key|type)|\\?.", re.DOTALL)
_ESCAPES = {"\n": r"\n", "\r": r"\r"} | {each: "\\" + each for each in r"\.+*?()|[]{}^$/"}


def pattern(notation: str, **values: str) -> str:
    """Translate the notation to a regular expression. `values` are regular expressions too."""
    symbols = _NOTATION | {f"${name}": value for name, value in values.items()}
    return "".join(symbols.get(each, literal(each[-1])) for each in _SYMBOL.findall(notation))


def literal(text: str) -> str:
    """Escape a text for both Python's and llguidance's regular expressions."""
    return "".join(_ESCAPES.get(each, each) for each in text)


def any_of(texts: list[str]) -> str:
    return f"(?:{'|'.join(map(literal, texts))})"
