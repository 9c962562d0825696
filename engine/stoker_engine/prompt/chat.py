"""Converts a chat request to the form that its template accepts, and renders it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from stoker_engine.parsing.json_schema import check_json
from stoker_engine.prompt.capabilities import TemplateCapabilities, with_content_parts
from stoker_engine.prompt.prefill import Prefill
from stoker_engine.prompt.repairs import (
    describe_tools,
    merge_system_messages,
    repair_chat,
    tools_as_text,
)
from stoker_engine.prompt.special_tokens import IMAGE_MARKER
from stoker_engine.prompt.template import Chat, TemplateMessage, TemplateRenderError, TemplateTool
from stoker_engine.prompt.tool_schemas import template_tools, tool_variants
from stoker_protocol.codec import check_shape
from stoker_protocol.completions import ToolCall
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import ChatCompletionRequest, Message, TextPart

Escape = Callable[[str, bool], str]
"""Escapes the special tokens in a text. The flag says whether the model wrote the text."""

_RESERVED_VARIABLES = {
    "add_generation_prompt",
    "bos_token",
    "eos_token",
    "messages",
    "strftime_now",
    "tools",
}
_MAX_ARGUMENT_DEPTH = 64


def render_chat(
    body: ChatCompletionRequest, created: int, capabilities: TemplateCapabilities, escape: Escape
) -> str:
    """Return the prompt text of a chat, with `IMAGE_MARKER` in place of each image."""
    messages = body.messages[:-1] if body.continue_final_message else body.messages
    chat = list(_template_messages(messages, capabilities, escape))
    if command := body.reasoning_effort and capabilities.thinking.system_command(
        body.reasoning_effort
    ):
        chat.insert(0, {"role": "system", "content": command})
    chat = merge_system_messages(chat, capabilities)
    tools = (
        [] if body.tool_choice == "none" else _escape_strings(template_tools(body.tools), escape)
    )
    variables = _escape_strings(_template_variables(body, capabilities), escape)
    if capabilities.calls is None:
        chat, tools = tools_as_text(chat, tools), []
    elif not capabilities.renders_tools:
        chat, tools = describe_tools(chat, tools, capabilities.calls.example), []
    try:
        chat = repair_chat(capabilities, chat, created, variables, has_tools=bool(tools))
        prompt, variables = _render_with_tools(chat, created, capabilities, variables, tools)
    except TemplateRenderError as cause:
        message = f"The model's chat template refused these messages: {cause}"
        raise InvalidRequestError(message, param="messages") from None
    if not (prefill := Prefill.of(body, capabilities.reasoning)):
        return prompt

    def render_answer(answer: TemplateMessage) -> str:
        answer = with_content_parts(answer) if capabilities.requires_content_parts else answer
        with suppress(TemplateRenderError):
            return capabilities.template.render(
                [*chat, answer], created, **variables, add_generation_prompt=False
            )
        return ""

    return prefill.append_to(
        prompt, capabilities.reasoning, render_answer, lambda text: escape(text, True)
    )


def _render_with_tools(
    chat: Chat,
    created: int,
    capabilities: TemplateCapabilities,
    variables: dict[str, Any],
    tools: list[TemplateTool],
) -> tuple[str, dict[str, Any]]:
    """Render with the first form of the tools that works. Also return the variables used."""
    if not tools:
        return capabilities.template.render(chat, created, **variables), variables
    for variant in tool_variants(tools, capabilities):
        variables = variables | {"tools": variant}
        try:
            return capabilities.template.render(chat, created, **variables), variables
        except TemplateRenderError as cause:
            last_error = cause
    raise last_error


def _template_messages(
    messages: list[Message], capabilities: TemplateCapabilities, escape: Escape
) -> Iterator[TemplateMessage]:
    function_names: dict[str, str] = {}
    for at, message in enumerate(messages):
        role = message.role
        if role == "developer" and not capabilities.supports_developer_role:
            role = "system"
        converted: TemplateMessage = {"role": role, "content": _message_text(message, escape)}
        if message.name:
            converted["name"] = escape(message.name, False)
        if message.reasoning_content:
            converted["reasoning_content"] = escape(message.reasoning_content, True)
            # gpt-oss calls this field `thinking`, and rejects it in a message that has content.
            if not converted["content"]:
                converted["thinking"] = converted["reasoning_content"]
        if message.tool_calls:
            function_names |= {call.id: call.function.name for call in message.tool_calls}
            converted["tool_calls"] = _escape_strings(
                [_template_call(each, capabilities) for each in message.tool_calls], escape
            )
        if (call_id := message.tool_call_id) is not None:
            if call_id not in function_names:
                reason = f"No earlier assistant message has a tool call with the id {call_id!r:.80}"
                raise InvalidRequestError(reason, param=f"messages[{at}].tool_call_id")
            converted["tool_call_id"] = escape(_template_call_id(call_id, capabilities), False)
            converted["name"] = escape(function_names[call_id], False)
        yield converted


def _message_text(message: Message, escape: Escape) -> str:
    from_model = message.role == "assistant"
    texts = [
        escape(p.text, from_model) if isinstance(p, TextPart) else IMAGE_MARKER
        for p in message.parts
    ]
    text = "\n".join(texts).replace(f"\n{IMAGE_MARKER}", IMAGE_MARKER)
    return text.replace(f"{IMAGE_MARKER}\n", IMAGE_MARKER)


def _template_call(call: ToolCall, capabilities: TemplateCapabilities) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _parse_arguments(call.function.arguments)}
    call_id = _template_call_id(call.id, capabilities)
    return {"id": call_id, "type": "function", "function": function}


def _parse_arguments(text: str) -> dict[str, Any]:
    """Return a call's arguments as the object that templates need.

    Text that is not a JSON object, such as a truncated call, is wrapped in one.
    """
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text.strip() or "{}")
        check_shape(arguments, _MAX_ARGUMENT_DEPTH)
        if isinstance(arguments, dict) or arguments in (None, []):
            # A JSON escape can produce a lone surrogate, which UTF-8 cannot encode.
            data = json.dumps(arguments or {}, ensure_ascii=False).encode("utf-16", "surrogatepass")
            return dict(json.loads(data.decode("utf-16", "replace")))
    return {"invalid_arguments": text}


def _template_call_id(call_id: str, capabilities: TemplateCapabilities) -> str:
    """Shorten a call id for Mistral's templates, which require nine letters or digits."""
    if (
        capabilities.calls
        and capabilities.requires_short_call_ids
        and not (len(call_id) == 9 and call_id.isalnum())
    ):
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return call_id


def _template_variables(
    body: ChatCompletionRequest, capabilities: TemplateCapabilities
) -> dict[str, Any]:
    if reserved := sorted(_RESERVED_VARIABLES & body.chat_template_kwargs.keys()):
        message = f"`chat_template_kwargs` cannot set `{reserved[0]}`"
        raise InvalidRequestError(message, param="chat_template_kwargs")
    check_json({"chat_template_kwargs": body.chat_template_kwargs}, "chat_template_kwargs")
    effort, explicit = body.reasoning_effort, body.chat_template_kwargs
    return (capabilities.thinking.variables(effort, explicit) if effort else {}) | explicit


def _escape_strings(value: Any, escape: Escape) -> Any:
    if isinstance(value, dict):
        return {
            _escape_strings(key, escape): _escape_strings(each, escape)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [_escape_strings(each, escape) for each in value]
    return escape(value, False) if isinstance(value, str) else value
