"""Detects what a chat template supports, by rendering small probe chats with it."""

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
from stoker_engine.prompt.template import (
    Chat,
    ChatTemplate,
    TemplateMessage,
    TemplateRenderError,
    TemplateTool,
)
from stoker_engine.prompt.thinking import ThinkingControls
from stoker_protocol.formats import Schema

_SYSTEM: TemplateMessage = {"role": "system", "content": "PROBE_SYSTEM"}
_QUESTION: TemplateMessage = {"role": "user", "content": "PROBE_QUESTION"}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key"}},
    "required": ["probe_key"],
}
_FUNCTION = {"name": "probe_name", "description": "PROBE_PURPOSE", "parameters": _PARAMETERS}
PROBE_TOOL: TemplateTool = {"type": "function", "function": _FUNCTION}
_SHORT_ID = "123456789"


class TemplateCapabilities:
    """The features and quirks of one chat template. Each is probed on first use."""

    def __init__(self, template: ChatTemplate, specials: Container[str]) -> None:
        self.template = template
        self.supports_developer_role = bool(re.search("['\"]developer['\"]", template.source))
        self._specials = specials

    @cached_property
    def requires_content_parts(self) -> bool:
        """Whether the template reads `content` only as a list of parts, and not as a string."""
        if "PROBE_QUESTION" in self._try_render([_QUESTION]):
            return False
        return "PROBE_QUESTION" in self._try_render([with_content_parts(_QUESTION)])

    @cached_property
    def supports_system_role(self) -> bool:
        chat = [_SYSTEM, _QUESTION]
        return "PROBE_SYSTEM" in self._try_render(
            [*map(with_content_parts, chat)] if self.requires_content_parts else chat
        )

    @cached_property
    def supports_later_system(self) -> bool:
        """Whether the template renders a system message in the middle of a chat."""
        answer = {"role": "assistant", "content": "Yes", "reasoning_content": ""}
        return (
            self._try_render([_SYSTEM, _QUESTION, answer, _SYSTEM, _QUESTION]).count("PROBE_SYSTEM")
            == 2
        )

    @cached_property
    def requires_reasoning_content(self) -> bool:
        """Whether the template fails on an assistant message without `reasoning_content`."""
        answer = {"role": "assistant", "content": "Yes"}
        return not self._try_render([_QUESTION, answer, _QUESTION])

    @cached_property
    def thinking(self) -> ThinkingControls:
        question = with_content_parts(_QUESTION) if self.requires_content_parts else _QUESTION
        return ThinkingControls(self._try_render, [question])

    @cached_property
    def reasoning(self) -> ReasoningSyntax | None:
        """The syntax of the model's reasoning blocks, or None if it has no known one."""
        source = self.template.source
        for each in REASONING_SYNTAXES:
            only_closes = each.close in source and not each.ignored_markers
            if each.open in source or each.open in self._specials or only_closes:
                return each
        return None

    @cached_property
    def calls(self) -> CallSyntax | None:
        """The tool call syntax, or None if the template omits tools or its syntax is unknown."""
        rendered = self._render_tool_calls([_SHORT_ID])
        if "PROBE_PURPOSE" not in rendered:
            return None
        return next(
            (each for each in CALL_SYNTAXES if re.search(_probe_call_pattern(each), rendered)), None
        )

    @cached_property
    def supports_parallel_calls(self) -> bool:
        return self._render_tool_calls([_SHORT_ID, _SHORT_ID[::-1]]).count("PROBE_VALUE") == 2

    @cached_property
    def requires_short_call_ids(self) -> bool:
        """Whether the template rejects a tool call id that is longer than nine characters."""
        return not self._render_tool_calls([f"call_{_SHORT_ID}"])

    @cached_property
    def python_types(self) -> frozenset[str]:
        """The JSON types that the template writes as Python literals in a call, such as `True`."""
        samples = {"boolean": True, "null": None, "array": ["a"], "object": {"a": 1}}
        tags = self.calls.tags if self.calls else None
        return frozenset(
            kind
            for kind, value in samples.items()
            if tags
            and f"{value}{tags.pad}{tags.end}" in self._render_tool_calls([_SHORT_ID], value)
        )

    @cached_property
    def escapes_unicode(self) -> bool:
        """Whether the template writes non-ASCII characters in a call as JSON escapes."""
        return "\\u00e9" in self._render_tool_calls([_SHORT_ID], ["é"])

    @cached_property
    def renders_full_schemas(self) -> bool:
        """Whether the template renders all of a tool's JSON schema.

        Some templates write each parameter as a type in a programming language, and drop the rest.
        """
        nested = {"type": "array", "items": {"anyOf": [{"const": "PROBE_SHOWN"}]}}
        defined = {"$defs": {"a": {"const": "PROBE_SHOWN"}}}
        return self._renders_schema({"properties": {"a": nested}}) and self._renders_schema(
            _PARAMETERS | defined
        )

    @cached_property
    def renders_enums(self) -> bool:
        return self._renders_schema(
            {"properties": {"a": {"type": "string", "enum": ["PROBE_SHOWN"]}}}
        )

    def _renders_schema(self, schema: Schema) -> bool:
        function = _FUNCTION | {"parameters": {"type": "object"} | schema}
        return "PROBE_SHOWN" in self._try_render(
            [_QUESTION], tools=[PROBE_TOOL | {"function": function}]
        )

    def _render_tool_calls(self, ids: list[str], value: object = "PROBE_VALUE") -> str:
        """Render a chat that has one tool call and one result for each id."""
        function = {"name": "probe_name", "arguments": {"probe_key": value}}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        result = {"role": "tool", "name": "probe_name", "content": "PROBE_RESULT"}
        chat = [
            _QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": calls},
            *(result | {"tool_call_id": each} for each in ids),
        ]
        return self._try_render(chat, tools=[PROBE_TOOL])

    def _try_render(self, chat: Chat, **variables: object) -> str:
        try:
            return self.template.render(chat, 0, **variables)
        except TemplateRenderError:
            return ""


def with_content_parts(message: TemplateMessage) -> TemplateMessage:
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _probe_call_pattern(syntax: CallSyntax) -> str:
    """Return a regular expression that matches the probe's tool call in this syntax."""
    arguments = '{ "probe_key" : "PROBE_VALUE" }'
    if tags := syntax.tags:
        arguments = f" {tags.key}PROBE_VALUE{tags.pad}{tags.end}"
    notation = f"{syntax.opening} {syntax.call} {syntax.closing}".replace("$arguments", arguments)
    return pattern(notation.strip(), name=literal("probe_name"), key=literal("probe_key"))
