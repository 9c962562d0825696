"""Each family's syntax. A model's is whichever matches what its own template writes.

Calls are in the notation of `notation.py`.

Turns a family's syntax into regular expressions that both Python and llguidance read.

Text stands for itself, except that a space is a little optional whitespace, `(a;b)` is either,
`$id` is an id that the model makes up, and the caller gives `$name` and `$key`.
"""

import re
from dataclasses import dataclass

_FIRST_MARKER = re.compile(r"<[^>$]+>?|\[\w+\]")


@dataclass(frozen=True)
class ArgumentTags:
    """Arguments that each stand between tags: strings bare, and other values as JSON."""

    key: str
    end: str
    pad: str = ""
    """Stands between a value and `end`, and is no part of the value."""


@dataclass(frozen=True)
class CallSyntax:
    family: str
    call: str
    opening: str = ""
    between: str | None = ""
    """None allows one call in a turn."""
    closing: str = ""
    tags: ArgumentTags | None = None
    """Without them, the arguments are a JSON object."""
    leading: bool = False
    """No marker sets a call apart from other text, so one can only begin the answer."""
    from_reasoning: bool = False
    other_triggers: tuple[str, ...] = ()

    @property
    def triggers(self) -> tuple[str, ...]:
        """Texts by which a model begins a call, which `tool_choice="none"` bans."""
        first = _FIRST_MARKER.match(self.opening or self.call)
        return (first[0], *self.other_triggers) if first else self.other_triggers

    @property
    def markers(self) -> list[str]:
        tags = [self.tags.key, self.tags.end] if self.tags else []
        return [self.opening, self.call, self.closing, *tags]


@dataclass(frozen=True)
class ReasoningSyntax:
    open: str
    close: str
    answer: str = ""
    """What leads into the answer."""
    asides: tuple[str, ...] = ()
    """Other markers that may stand in the answer, and are no part of its text."""

    @property
    def markers(self) -> list[str]:
        return [each for each in (self.open, self.close, self.answer, *self.asides) if each]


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
        between=None,
        leading=True,
        other_triggers=("<|python_tag|>",),
    ),
    CallSyntax("Mistral", "[TOOL_CALLS]$name([CALL_ID]$id;)[ARGS]$arguments"),
    CallSyntax(
        "Mistral Nemo",
        '{ "name" : "$name" , "arguments" : $arguments( , "id" : "$id";) }',
        opening="[TOOL_CALLS] [",
        between=",",
        closing="]",
    ),
    CallSyntax(
        "gpt-oss",
        f"(to=functions.$name{_CHANNEL};{_CHANNEL} to=functions.$name)"
        " (<|constrain|> ;)(json;code;)<|message|>$arguments",
        between=None,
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
        from_reasoning=True,
    ),
    CallSyntax(
        "Command R7B",
        '{ "tool_call_id" : "$id" , "tool_name" : "$name" , "parameters" : $arguments }',
        opening="<|START_ACTION|> [",
        between=",",
        closing="] <|END_ACTION|>",
    ),
    CallSyntax("Nemotron", _JSON, opening="<TOOLCALL> [", between=",", closing="] </TOOLCALL>"),
    CallSyntax("Functionary 3.1", _FUNCTION),
)

THINK = ReasoningSyntax("<think>", "</think>")
REASONING_SYNTAXES = (
    ReasoningSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        asides=(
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


_MEANINGS = {" ": r"[ \t\r\n]{0,8}", "(": "(?:", ";": "|", ")": ")", "$id": "[A-Za-z0-9_]{1,32}"}
_SYMBOL = re.compile(r"\$(?:id|name|key)|.", re.DOTALL)
_ESCAPES = {"\n": r"\n", "\r": r"\r"} | {each: "\\" + each for each in r"\.+*?()|[]{}^$/"}


def pattern(notation: str, **given: str) -> str:
    meanings = _MEANINGS | {f"${name}": value for name, value in given.items()}
    return "".join(meanings.get(each) or literal(each) for each in _SYMBOL.findall(notation))


def literal(text: str) -> str:
    return "".join(_ESCAPES.get(each, each) for each in text)


def any_of(texts: list[str]) -> str:
    return f"(?:{'|'.join(map(literal, texts))})"
