"""Puts a chat into the shape that its template takes, and renders it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from stoker_engine.prompt.generic_tools import with_generic_tools
from stoker_engine.prompt.habits import Habits, as_parts
from stoker_engine.prompt.markers import IMAGE
from stoker_engine.prompt.reshaping import (
    one_call_each,
    simplified,
    with_instructions_placed,
    with_results_answered,
    with_system,
)
from stoker_engine.prompt.template import Turn
from stoker_protocol.completions import ToolCall
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function
from stoker_protocol.requests import ChatCompletionRequest, Message, TextPart

Hide = Callable[[str, bool], str]
"""Hides the markers in a text, given whether the model wrote it."""

_RESERVED = {"add_generation_prompt", "bos_token", "eos_token", "messages", "strftime_now", "tools"}


def render_chat(body: ChatCompletionRequest, created: int, habits: Habits, hide: Hide) -> str:
    turns = with_instructions_placed(list(_turns(body.messages, habits, hide)), habits)
    offered = [] if body.tool_choice == "none" else body.tools
    tools = [_hidden(_describe(tool.function), hide) for tool in offered]
    variables = _hidden(_variables(body), hide)
    if tools or any("tool_calls" in turn for turn in turns):
        if habits.calls is None:
            turns = with_generic_tools(turns, tools)
        else:
            turns = turns if habits.takes_parallel_calls else list(one_call_each(turns))
            variables |= {"tools": tools} if tools else {}
    if turns[0]["role"] == "system" and not (
        habits.takes_system_before_a_result if turns[-1]["role"] == "tool" else habits.takes_system
    ):
        turns = with_system(turns[1:], turns[0]["content"], role="user")
    if habits.wants_parts:
        turns = [*map(as_parts, turns)]
    try:
        return habits.template.render(turns, created, **variables)
    except InvalidRequestError:
        if "tools" in variables:
            variables["tools"] = simplified(tools)
        return habits.template.render(with_results_answered(turns), created, **variables)


def _turns(messages: list[Message], habits: Habits, hide: Hide) -> Iterator[Turn]:
    called: dict[str, str] = {}
    for at, message in enumerate(messages):
        role = message.role
        role = "system" if role == "developer" and not habits.knows_developer else role
        turn: Turn = {"role": role, "content": _text(message, hide)}
        if message.name:
            turn["name"] = hide(message.name, False)
        if role == "assistant" and habits.needs_reasoning:
            turn["reasoning_content"] = ""
        if message.reasoning_content:
            turn["reasoning_content"] = hide(message.reasoning_content, True)
            if not turn["content"]:  # gpt-oss has its own name, and refuses it beside content.
                turn["thinking"] = turn["reasoning_content"]
        if message.tool_calls:
            called |= {call.id: call.function.name for call in message.tool_calls}
            calls = enumerate(message.tool_calls)
            shaped = [_call(each, f"messages[{at}].tool_calls[{i}]", habits) for i, each in calls]
            turn["tool_calls"] = _hidden(shaped, hide)
        if (answered := message.tool_call_id) is not None:
            if answered not in called:
                reason = f"No earlier assistant message has a tool call with the id {answered!r}"
                raise InvalidRequestError(reason, param=f"messages[{at}].tool_call_id")
            turn |= _hidden({"tool_call_id": _id(answered, habits), "name": called[answered]}, hide)
        yield turn


def _text(message: Message, hide: Hide) -> str:
    from_model = message.role == "assistant"
    texts = [hide(p.text, from_model) if isinstance(p, TextPart) else IMAGE for p in message.parts]
    return "\n".join(texts).replace(f"\n{IMAGE}", IMAGE).replace(f"{IMAGE}\n", IMAGE)


def _call(call: ToolCall, place: str, habits: Habits) -> Turn:
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        param = f"{place}.function.arguments"
        raise InvalidRequestError(f"`{param}` is not a JSON object", param=param)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _id(call.id, habits), "type": "function", "function": function}


def _id(given: str, habits: Habits) -> str:
    """Mistral's templates refuse an id that is not nine letters and digits."""
    if habits.calls and habits.needs_short_ids and not (len(given) == 9 and given.isalnum()):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _describe(function: Function) -> Turn:
    """Templates take it for granted that these keys are there."""
    parameters = function.parameters or {}
    described = {
        "name": function.name,
        "description": function.description or "",
        "parameters": {"type": "object", "properties": {}} | parameters,
    }
    return {"type": "function", "function": described}


def _variables(body: ChatCompletionRequest) -> dict[str, Any]:
    if reserved := sorted(_RESERVED & body.chat_template_kwargs.keys()):
        message = f"`chat_template_kwargs` cannot set `{reserved[0]}`"
        raise InvalidRequestError(message, param="chat_template_kwargs")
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
