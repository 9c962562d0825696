"""Puts a chat into the shape that its template takes, and renders it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from stoker_engine.parsing.json_schema import check_json
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.repairs import shaped_for
from stoker_engine.prompt.reshaping import with_generic_tools, with_instructions_placed
from stoker_engine.prompt.special_tokens import IMAGE
from stoker_engine.prompt.template import TemplateRefusedError, Turn
from stoker_engine.prompt.tool_schemas import described, presentations
from stoker_protocol.codec import check_shape
from stoker_protocol.completions import ToolCall
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import ChatCompletionRequest, Message, TextPart

Hide = Callable[[str, bool], str]
"""Hides the markers in a text, given whether the model wrote it."""

_RESERVED = {"add_generation_prompt", "bos_token", "eos_token", "messages", "strftime_now", "tools"}
_DEEPEST_ARGUMENTS = 64


def render_chat(
    body: ChatCompletionRequest, created: int, capabilities: TemplateCapabilities, hide: Hide
) -> str:
    turns = with_instructions_placed(list(_turns(body.messages, capabilities, hide)), capabilities)
    tools = [] if body.tool_choice == "none" else _hidden(described(body.tools), hide)
    variables = _hidden(_variables(body), hide)
    if capabilities.calls is None:
        turns, tools = with_generic_tools(turns, tools), []
    try:
        turns = shaped_for(capabilities, turns, created, variables, has_tools=bool(tools))
        if not tools:
            return capabilities.template.render(turns, created, **variables)
        for shown in presentations(tools, capabilities):
            try:
                return capabilities.template.render(turns, created, **variables, tools=shown)
            except TemplateRefusedError as cause:
                refusal = cause
        raise refusal
    except TemplateRefusedError as cause:
        message = f"The model's chat template refused these messages: {cause}"
        raise InvalidRequestError(message, param="messages") from None


def _turns(
    messages: list[Message], capabilities: TemplateCapabilities, hide: Hide
) -> Iterator[Turn]:
    called: dict[str, str] = {}
    for at, message in enumerate(messages):
        role = message.role
        role = "system" if role == "developer" and not capabilities.knows_developer else role
        turn: Turn = {"role": role, "content": _text(message, hide)}
        if message.name:
            turn["name"] = hide(message.name, False)
        if message.reasoning_content:
            turn["reasoning_content"] = hide(message.reasoning_content, True)
            if not turn["content"]:  # gpt-oss has its own name, and refuses it beside content.
                turn["thinking"] = turn["reasoning_content"]
        if message.tool_calls:
            called |= {call.id: call.function.name for call in message.tool_calls}
            turn["tool_calls"] = _hidden(
                [_call(each, capabilities) for each in message.tool_calls], hide
            )
        if (answered := message.tool_call_id) is not None:
            if answered not in called:
                reason = (
                    f"No earlier assistant message has a tool call with the id {answered!r:.80}"
                )
                raise InvalidRequestError(reason, param=f"messages[{at}].tool_call_id")
            turn |= _hidden(
                {"tool_call_id": _id(answered, capabilities), "name": called[answered]}, hide
            )
        yield turn


def _text(message: Message, hide: Hide) -> str:
    from_model = message.role == "assistant"
    texts = [hide(p.text, from_model) if isinstance(p, TextPart) else IMAGE for p in message.parts]
    return "\n".join(texts).replace(f"\n{IMAGE}", IMAGE).replace(f"{IMAGE}\n", IMAGE)


def _call(call: ToolCall, capabilities: TemplateCapabilities) -> Turn:
    function = {"name": call.function.name, "arguments": _arguments(call.function.arguments)}
    return {"id": _id(call.id, capabilities), "type": "function", "function": function}


def _arguments(text: str) -> dict[str, Any]:
    """Templates need an object. Any other text, such as a call that was cut short, goes in one."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text.strip() or "{}")
        check_shape(arguments, _DEEPEST_ARGUMENTS)
        if isinstance(arguments, dict) or arguments in (None, []):
            # An escape can spell half a surrogate pair, which UTF-8 cannot encode.
            data = json.dumps(arguments or {}, ensure_ascii=False).encode("utf-16", "surrogatepass")
            return dict(json.loads(data.decode("utf-16", "replace")))
    return {"invalid_arguments": text}


def _id(given: str, capabilities: TemplateCapabilities) -> str:
    """Mistral's templates refuse an id that is not nine letters and digits."""
    if (
        capabilities.calls
        and capabilities.needs_short_ids
        and not (len(given) == 9 and given.isalnum())
    ):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _variables(body: ChatCompletionRequest) -> dict[str, Any]:
    if reserved := sorted(_RESERVED & body.chat_template_kwargs.keys()):
        message = f"`chat_template_kwargs` cannot set `{reserved[0]}`"
        raise InvalidRequestError(message, param="chat_template_kwargs")
    check_json({"chat_template_kwargs": body.chat_template_kwargs}, "chat_template_kwargs")
    effort: dict[str, Any] = {"reasoning_effort": body.reasoning_effort}
    if body.reasoning_effort == "none":
        effort["enable_thinking"] = False
    return (effort if body.reasoning_effort else {}) | body.chat_template_kwargs


def _hidden(value: Any, hide: Hide) -> Any:
    if isinstance(value, dict):
        return {_hidden(key, hide): _hidden(each, hide) for key, each in value.items()}
    if isinstance(value, list):
        return [_hidden(each, hide) for each in value]
    return hide(value, False) if isinstance(value, str) else value
