"""The tool call and reasoning syntax of each model family.

A model uses the syntax that matches what its chat template writes.

Tool calls are described in a small notation, which `pattern` turns into regular expressions that
both Python and llguidance accept. Text is literal, except that a space is optional whitespace,
`(a;b)` is either `a` or `b`, and `$id` is an id that the model invents. The caller substitutes
`$name`, `$key` and `$arguments`.
"""

import re
from dataclasses import dataclass

_FIRST_MARKER = re.compile(r"<[^>$]+>?|\[\w+\]")


@dataclass(frozen=True)
class ArgumentTags:
    """The XML-like tags around each argument. Strings are unquoted, and other values are JSON."""

    key: str
    end: str
    pad: str = ""
    """Padding between a value and `end`, which is not part of the value."""


@dataclass(frozen=True)
class CallSyntax:
    """How one model family writes tool calls."""

    family: str
    call: str
    opening: str = ""
    separator: str | None = ""
    """The text between two calls. None means that an answer can have only one call."""
    closing: str = ""
    tags: ArgumentTags | None = None
    """None means that the arguments are a JSON object."""
    only_at_start: bool = False
    """Whether a call can only start the answer, because no marker distinguishes it from text."""
    allowed_in_reasoning: bool = False
    """Whether a call inside the reasoning counts at once, and ends the reasoning."""
    other_triggers: tuple[str, ...] = ()

    @property
    def triggers(self) -> tuple[str, ...]:
        """The strings that start a tool call, which `tool_choice="none"` bans."""
        first = _FIRST_MARKER.match(self.opening or self.call)
        return (first[0], *self.other_triggers) if first else self.other_triggers

    @property
    def markers(self) -> list[str]:
        tags = [self.tags.key, self.tags.end] if self.tags else []
        return [self.opening, self.call, self.closing, *tags]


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


_JSON = '{ "name" : "$name" , "arguments" : $arguments }'
_FUNCTION = "<function=$name>$arguments </function>"
_CHANNEL = "<|channel|>(commentary;analysis)"

HERMES = CallSyntax("Hermes", f"<tool_call> {_JSON} </tool_call>")
CALL_SYNTAXES = (
    HERMES,
    CallSyntax(
        "Qwen XML",
        f"<tool_call> {_FUNCTION} </tool_call>",
        tags=ArgumentTags("<parameter=$key>\n", "</parameter>", pad="\n"),
        other_triggers=("<function=",),
    ),
    CallSyntax(
        "Seed",
        f"<seed:tool_call> {_FUNCTION} </seed:tool_call>",
        tags=ArgumentTags("<parameter=$key>", "</parameter>"),
    ),
    CallSyntax(
        "GLM",
        "<tool_call>$name$arguments </tool_call>",
        tags=ArgumentTags("<arg_key>$key</arg_key> <arg_value>", "</arg_value>"),
    ),
    CallSyntax(
        "MiniMax M2",
        '<invoke name="$name">$arguments </invoke>',
        opening="<minimax:tool_call>",
        closing="</minimax:tool_call>",
        tags=ArgumentTags('<parameter name="$key">', "</parameter>"),
    ),
    CallSyntax(
        "Llama 3",
        '{ ("type" : "function" , ;)"name" : "$name" , "parameters" : $arguments }',
        opening="(<|python_tag|>;)",
        separator=None,
        only_at_start=True,
        other_triggers=("<|python_tag|>",),
    ),
    CallSyntax("Mistral", "[TOOL_CALLS]$name([CALL_ID]$id;)[ARGS]$arguments"),
    CallSyntax(
        "Mistral Nemo",
        '{ "name" : "$name" , "arguments" : $arguments( , "id" : "$id";) }',
        opening="[TOOL_CALLS] [",
        separator=",",
        closing="]",
    ),
    CallSyntax(
        "gpt-oss",
        f"(to=functions.$name{_CHANNEL};{_CHANNEL} to=functions.$name)"
        " (<|constrain|> ;)(json;code;)<|message|>$arguments",
        separator=None,
        other_triggers=(
            "to=functions",
            "<|channel|>commentary to",
            "<|channel|>analysis to",
            "<|start|>assistant to",
        ),
    ),
    CallSyntax(
        "Kimi K2",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        allowed_in_reasoning=True,
    ),
    CallSyntax(
        "Command R7B",
        '{ "tool_call_id" : "$id" , "tool_name" : "$name" , "parameters" : $arguments }',
        opening="<|START_ACTION|> [",
        separator=",",
        closing="] <|END_ACTION|>",
    ),
    CallSyntax("Nemotron", _JSON, opening="<TOOLCALL> [", separator=",", closing="] </TOOLCALL>"),
    CallSyntax("Functionary 3.1", _FUNCTION),
)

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
    ReasoningSyntax("<|channel>thought", "<channel|>"),
    ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningSyntax("<seed:think>", "</seed:think>"),
    ReasoningSyntax("<mm:think>", "</mm:think>"),
    ReasoningSyntax("<ifm|think>", "</ifm|think>"),
    ReasoningSyntax("<think:opensource>", "</think:opensource>"),
    ReasoningSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningSyntax("[THINK]", "[/THINK]"),
    THINK,
)


_NOTATION = {" ": r"[ \t\r\n]{0,8}", "(": "(?:", ";": "|", ")": ")", "$id": "[A-Za-z0-9_]{1,32}"}
_SYMBOL = re.compile(r"\$(?:id|name|key)|.", re.DOTALL)
_ESCAPES = {"\n": r"\n", "\r": r"\r"} | {each: "\\" + each for each in r"\.+*?()|[]{}^$/"}


def pattern(notation: str, **values: str) -> str:
    """Translate the notation to a regular expression. `values` are regular expressions too."""
    symbols = _NOTATION | {f"${name}": value for name, value in values.items()}
    return "".join(symbols.get(each) or literal(each) for each in _SYMBOL.findall(notation))


def literal(text: str) -> str:
    """Escape a text for both Python's and llguidance's regular expressions."""
    return "".join(_ESCAPES.get(each, each) for each in text)


def any_of(texts: list[str]) -> str:
    return f"(?:{'|'.join(map(literal, texts))})"
