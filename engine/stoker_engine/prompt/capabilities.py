"""What a chat template takes and writes, found by rendering small chats with it."""

import re
from collections.abc import Container
from functools import cached_property

from stoker_engine.parsing.syntax import (
    CALL_SYNTAXES,
    REASONING_SYNTAXES,
    CallSyntax,
    ReasoningSyntax,
    literal,
    pattern,
)
from stoker_engine.prompt.template import ChatTemplate, TemplateRefusedError, Turn
from stoker_protocol.formats import Schema

_SYSTEM: Turn = {"role": "system", "content": "PROBE_SYSTEM"}
_QUESTION: Turn = {"role": "user", "content": "PROBE_QUESTION"}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key"}},
    "required": ["probe_key"],
}
_FUNCTION = {"name": "probe_name", "description": "PROBE_PURPOSE", "parameters": _PARAMETERS}
PROBE_TOOL: Turn = {"type": "function", "function": _FUNCTION}
_SHORT_ID = "123456789"


class TemplateCapabilities:
    def __init__(self, template: ChatTemplate, specials: Container[str]) -> None:
        self.template = template
        self.knows_developer = bool(re.search("['\"]developer['\"]", template.source))
        self._specials = specials

    @cached_property
    def wants_parts(self) -> bool:
        """Whether it reads content only as a list of parts."""
        if "PROBE_QUESTION" in self._try([_QUESTION]):
            return False
        return "PROBE_QUESTION" in self._try([as_parts(_QUESTION)])

    @cached_property
    def takes_system(self) -> bool:
        chat = [_SYSTEM, _QUESTION]
        return "PROBE_SYSTEM" in self._try([*map(as_parts, chat)] if self.wants_parts else chat)

    @cached_property
    def takes_later_system(self) -> bool:
        answer = {"role": "assistant", "content": "Yes", "reasoning_content": ""}
        return (
            self._try([_SYSTEM, _QUESTION, answer, _SYSTEM, _QUESTION]).count("PROBE_SYSTEM") == 2
        )

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether it refuses an earlier answer that has no `reasoning_content`."""
        answer = {"role": "assistant", "content": "Yes"}
        return not self._try([_QUESTION, answer, _QUESTION])

    @cached_property
    def reasoning(self) -> ReasoningSyntax | None:
        source = self.template.source
        for each in REASONING_SYNTAXES:
            only_closes = each.close in source and not each.asides
            if each.open in source or each.open in self._specials or only_closes:
                return each
        return None

    @cached_property
    def calls(self) -> CallSyntax | None:
        """None if it does not list tools, or writes calls in no syntax that is known."""
        rendered = self._round_trip([_SHORT_ID])
        if "PROBE_PURPOSE" not in rendered:
            return None
        return next((each for each in CALL_SYNTAXES if re.search(_probe(each), rendered)), None)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._round_trip([_SHORT_ID, _SHORT_ID[::-1]]).count("PROBE_VALUE") == 2

    @cached_property
    def needs_short_ids(self) -> bool:
        return not self._round_trip([f"call_{_SHORT_ID}"])

    @cached_property
    def python_types(self) -> frozenset[str]:
        """The JSON types whose values it writes in a call as Python does, such as `True`."""
        samples = {"boolean": True, "null": None, "array": ["a"], "object": {"a": 1}}
        tags = self.calls.tags if self.calls else None
        return frozenset(
            kind
            for kind, value in samples.items()
            if tags and f"{value}{tags.pad}{tags.end}" in self._round_trip([_SHORT_ID], value)
        )

    @cached_property
    def escapes_unicode(self) -> bool:
        """Whether it writes a call's characters beyond ASCII as JSON's escapes."""
        return "\\u00e9" in self._round_trip([_SHORT_ID], ["é"])

    @cached_property
    def shows_whole_schemas(self) -> bool:
        """Others write each parameter as a type in some programming language, and lose the rest."""
        nested = {"type": "array", "items": {"anyOf": [{"const": "PROBE_SHOWN"}]}}
        defined = {"$defs": {"a": {"const": "PROBE_SHOWN"}}}
        return self._shows({"properties": {"a": nested}}) and self._shows(_PARAMETERS | defined)

    @cached_property
    def shows_enums(self) -> bool:
        return self._shows({"properties": {"a": {"type": "string", "enum": ["PROBE_SHOWN"]}}})

    def _shows(self, schema: Schema) -> bool:
        function = _FUNCTION | {"parameters": {"type": "object"} | schema}
        return "PROBE_SHOWN" in self._try([_QUESTION], tools=[PROBE_TOOL | {"function": function}])

    def _round_trip(self, ids: list[str], value: object = "PROBE_VALUE") -> str:
        function = {"name": "probe_name", "arguments": {"probe_key": value}}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        result = {"role": "tool", "name": "probe_name", "content": "PROBE_RESULT"}
        chat = [
            _QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": calls},
            *(result | {"tool_call_id": each} for each in ids),
        ]
        return self._try(chat, tools=[PROBE_TOOL])

    def _try(self, chat: list[Turn], **variables: object) -> str:
        try:
            return self.template.render(chat, 0, **variables)
        except TemplateRefusedError:
            return ""


def as_parts(turn: Turn) -> Turn:
    if isinstance(turn["content"], list):
        return turn
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _probe(syntax: CallSyntax) -> str:
    """What the probe's call looks like in this syntax."""
    arguments = '{ "probe_key" : "PROBE_VALUE" }'
    if tags := syntax.tags:
        arguments = f" {tags.key}PROBE_VALUE{tags.pad}{tags.end}"
    whole = f"{syntax.opening} {syntax.call} {syntax.closing}".replace("$arguments", arguments)
    return pattern(whole.strip(), name=literal("probe_name"), key=literal("probe_key"))
