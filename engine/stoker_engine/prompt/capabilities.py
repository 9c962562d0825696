"""Detects what a chat template supports, by rendering small probe chats with it."""

import re
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

from stoker_engine.parsing.derivation import (
    ANSWER,
    CALL_IDS,
    KEY,
    NAME,
    VALUE,
    TemplateSamples,
    derive_call_syntax,
)
from stoker_engine.parsing.syntax import REASONING_SYNTAXES, CallSyntax, ReasoningSyntax
from stoker_engine.prompt.call_rendering import CallRendering, candidate_renderings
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
    "properties": {KEY: {"type": "string", "description": "A key"}},
    "required": [KEY],
}
_FUNCTION = {"name": NAME, "description": "PROBE_PURPOSE", "parameters": _PARAMETERS}
PROBE_TOOL: TemplateTool = {"type": "function", "function": _FUNCTION}
_MAX_SAMPLE_CHARS = 16_384
"""Bounds the work of comparing samples. A real template's turn is far shorter."""


class TemplateCapabilities:
    """The features and quirks of one chat template. Each is probed on first use."""

    def __init__(
        self, template: ChatTemplate, specials: Container[str], end_tokens: Sequence[str] = ()
    ) -> None:
        self.template = template
        self.supports_developer_role = bool(re.search("['\"]developer['\"]", template.source))
        self._specials, self._end_tokens = specials, end_tokens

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
        # Some templates assemble a marker from parts, so that only a rendering shows it.
        source = self.template.source + self._try_render([_QUESTION])
        for each in REASONING_SYNTAXES:
            only_closes = each.close in source and not each.ignored_markers
            if each.open in source or each.open in self._specials or only_closes:
                return each
        return None

    @cached_property
    def call_rendering(self) -> CallRendering:
        """The first form in which the template renders a call's arguments."""
        message = _calls_message([{KEY: VALUE}])
        for each in candidate_renderings(self.template.source):
            chat = [_QUESTION, each.apply(message), _tool_result(CALL_IDS[0])]
            rendered = self._try_render(chat, tools=[PROBE_TOOL])
            # A template that expects JSON text may print a dict in Python's notation.
            if VALUE in rendered and str({KEY: VALUE}) not in rendered:
                return each
        return CallRendering()

    @cached_property
    def calls(self) -> CallSyntax | None:
        """The tool call syntax, or None if the template writes no calls that can be parsed."""

        def turn(*messages: TemplateMessage) -> str:
            rendered = self._render_with_tools([_QUESTION, *messages])
            return rendered.partition(_QUESTION["content"])[2][:_MAX_SAMPLE_CHARS]

        # Some templates treat a final assistant message as unfinished, and others do not let the
        # user speak directly after a call.
        follow_up = [{"role": "user", "content": "PROBE_FOLLOW_UP"}]
        follow_up = follow_up if VALUE in turn(_calls_message([{KEY: VALUE}]), *follow_up) else []
        answer = {"role": "assistant", "content": ANSWER, "reasoning_content": ""}
        return derive_call_syntax(
            TemplateSamples(
                lambda arguments: turn(_calls_message(arguments), *follow_up),
                generation_prompt=turn(),
                answer=turn(answer, *follow_up),
                reasoning=self.reasoning,
                end_tokens=self._end_tokens,
            )
        )

    @cached_property
    def renders_tools(self) -> bool:
        """Whether the template describes the tools. DeepSeek V3's renders only the calls."""
        return "PROBE_PURPOSE" in self._render_with_tools([_QUESTION])

    @cached_property
    def supports_parallel_calls(self) -> bool:
        return self._render_tool_calls(CALL_IDS).count(VALUE) == 2

    @cached_property
    def requires_short_call_ids(self) -> bool:
        """Whether the template rejects a tool call id that is longer than nine characters."""
        return not self._render_tool_calls([f"call_{CALL_IDS[0]}"])

    @cached_property
    def python_types(self) -> frozenset[str]:
        """The JSON types that the template writes as Python literals between tags, as in `True`."""
        samples = {"boolean": True, "null": None, "array": ["a"], "object": {"a": 1}}
        if not (tags := self.calls.tags if self.calls else None):
            return frozenset()
        end = tags.pad + tags.end.replace("$key", KEY)
        return frozenset(
            kind
            for kind, value in samples.items()
            if f"{value}{end}" in self._render_tool_calls(CALL_IDS[:1], value)
        )

    @cached_property
    def escapes_unicode(self) -> bool:
        """Whether the template writes non-ASCII characters in a call as JSON escapes."""
        return "\\u00e9" in self._render_tool_calls(CALL_IDS[:1], ["é"])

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

    def _render_tool_calls(self, ids: Sequence[str], value: object = VALUE) -> str:
        """Render a chat that has one tool call and one result for each id."""
        calls = _calls_message([{KEY: value}] * len(ids), ids)
        return self._render_with_tools([_QUESTION, calls, *map(_tool_result, ids)])

    def _render_with_tools(self, chat: Chat) -> str:
        chat = [*map(self.call_rendering.apply, chat)]
        chat = [*map(with_content_parts, chat)] if self.requires_content_parts else chat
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


def _tool_result(call_id: str) -> TemplateMessage:
    return {"role": "tool", "name": NAME, "content": "PROBE_RESULT", "tool_call_id": call_id}


def _calls_message(
    arguments: list[dict[str, Any]], ids: Sequence[str] = CALL_IDS
) -> TemplateMessage:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": each}}
        for call_id, each in zip(ids, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": calls}
