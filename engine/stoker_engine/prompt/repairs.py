"""Repairs a chat that OpenAI's API allows, but that the model's template rejects or truncates.

Each candidate is first rendered as an outline, in which a numbered label replaces every text and
tool call. The labels that are missing from the result show what the template dropped, and so which
repair to try next.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, groupby, takewhile, zip_longest
from typing import Any

from stoker_engine.parsing.derivation import CALL_IDS, KEY, NAME, VALUE
from stoker_engine.prompt.capabilities import PROBE_TOOL, TemplateCapabilities, with_content_parts
from stoker_engine.prompt.template import Chat, TemplateMessage, TemplateRenderError, TemplateTool
from stoker_protocol.errors import InvalidRequestError

Repair = Callable[[Chat], Chat]

_LABEL = re.compile(r"TEXT_\d+_")
_SYSTEM_ROLES = ("system", "developer")
# The messages to insert where a template requires the roles to alternate.
_FILLERS = {"user": "Continue.", "assistant": "OK."}
_TOOL_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, reply in this form, and wait for the result:
{example}
If you need no function, just answer."""
# A model that was not trained on tool results takes a bare one as a cue to repeat its call.
_AFTER_RESULTS = (
    "The call is done. Answer me in plain words from this result, or take the next step if one"
    " remains."
)
_HERMES_EXAMPLE = f"""<tool_call>
{{"name": "{NAME}", "arguments": {{"{KEY}": "{VALUE}"}}}}
</tool_call>"""
_EXAMPLE_WORDS = {
    NAME: "the function's name",
    KEY: "a parameter",
    VALUE: "its value",
    CALL_IDS[0]: "call_0",
}

_dumps = partial(json.dumps, ensure_ascii=False)


def _prepend_text(chat: Chat, text: str, *, role: str) -> Chat:
    """Put a text first: in the first message if that has this role, or else in a new one."""
    if chat and chat[0]["role"] == role:
        return [chat[0] | {"content": f"{text}\n\n{chat[0]['content']}"}, *chat[1:]]
    return [{"role": role, "content": text}, *chat]


def merge_system_messages(chat: Chat, capabilities: TemplateCapabilities) -> Chat:
    """Merge the leading system messages into one.

    Later system messages become user text if the template does not support them.
    """
    leading = [*takewhile(lambda message: message["role"] in _SYSTEM_ROLES, chat)]
    rest = chat[len(leading) :]
    has_later_system = any(message["role"] in _SYSTEM_ROLES for message in rest)
    if has_later_system and not capabilities.supports_later_system:
        rest = _system_to_user(rest)
    joined = "\n\n".join(each["content"] for each in leading)
    return [leading[0] | {"content": joined}, *rest] if leading else rest


def _system_to_user(chat: Chat) -> Chat:
    """Move each run of system messages into the next user message, or into a new one."""
    result: Chat = []
    texts: list[str] = []
    for message in chat:
        if message["role"] in _SYSTEM_ROLES:
            texts.append(message["content"])
        else:
            result += (
                _prepend_text([message], "\n\n".join(texts), role="user") if texts else [message]
            )
            texts = []
    return result + _prepend_text([], "\n\n".join(texts), role="user") if texts else result


def _split_parallel_calls(chat: Chat) -> Iterator[TemplateMessage]:
    """Give each tool call its own assistant message, followed by the call's result."""
    for message, results in _group_with_results(chat):
        if len(calls := message.get("tool_calls", [])) < 2:
            yield from (message, *results)
            continue
        by_id: dict[str, deque[TemplateMessage]] = defaultdict(deque)
        for result in results:
            by_id[result["tool_call_id"]].append(result)
        for at, call in enumerate(calls):
            yield (_empty_copy(message) if at else message) | {"tool_calls": [call]}
            if pending := by_id[call["id"]]:
                yield pending.popleft()
        yield from chain.from_iterable(by_id.values())


def _split_text_from_calls(chat: Chat) -> Chat:
    """Move an assistant's text into its own message, for templates that drop it beside a call."""
    result = []
    for message in chat:
        if message.get("tool_calls") and message["content"].strip():
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = _empty_copy(message) | {"tool_calls": message["tool_calls"]}
        result.append(message)
    return result


def _alternate_roles(chat: Chat) -> Chat:
    """Make the chat start with the user, and then alternate between user and assistant.

    Tool calls and their results do not count in the alternation, as in Mistral's templates.
    """
    leading = [*takewhile(lambda message: message["role"] in _SYSTEM_ROLES, chat)]
    rest = _merge_consecutive([*_fix_orphans(_system_to_user(chat[len(leading) :]))])
    if not rest:
        return _system_to_user(leading) or [_filler("user")]
    result, last_role = leading, None
    for message in rest:
        role = message["role"]
        is_text = role != "tool" and not message.get("tool_calls")
        if (is_text and role == last_role) or (last_role is None and role != "user"):
            last_role = "assistant" if role == "user" else "user"
            result.append(_filler(last_role))
        result.append(message)
        last_role = role if is_text else last_role
    return result


def _tool_result_to_user(result: TemplateMessage) -> TemplateMessage:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _fix_orphans(chat: Chat) -> Iterator[TemplateMessage]:
    """Drop empty assistant messages, and turn tool results that follow no call into user text."""
    for message, results in _group_with_results(chat):
        if message.get("tool_calls"):
            yield from (message, *results)
            continue
        if message["role"] != "assistant" or message["content"].strip():
            yield message
        yield from map(_tool_result_to_user, results)


def _merge_consecutive(chat: Chat) -> Chat:
    """Merge consecutive text messages that have the same role."""
    result: Chat = []
    for (role, calls), group in groupby(chat, lambda each: (each["role"], "tool_calls" in each)):
        run = [*group]
        if calls or role == "tool":
            result += run
        else:
            result.append(run[-1] | {"content": "\n\n".join(message["content"] for message in run)})
    return result


def _group_with_results(chat: Chat) -> list[tuple[TemplateMessage, Chat]]:
    """Pair each message with the tool results that directly follow it."""
    groups: list[tuple[TemplateMessage, Chat]] = []
    for message in chat:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _empty_copy(message: TemplateMessage) -> TemplateMessage:
    return {"role": "assistant"} | {k: "" for k in ("content", "reasoning_content") if k in message}


def _filler(role: str) -> TemplateMessage:
    return {"role": role, "content": _FILLERS[role]}


def tools_as_text(chat: Chat, tools: list[TemplateTool]) -> Chat:
    """Write tools, calls and results as ordinary text, for a template without tool support.

    The tools are listed in the system prompt, and calls use the Hermes syntax.
    """
    runs: list[Chat] = []
    after_result = False
    for message, following in zip_longest(chat, chat[1:]):
        is_result = message["role"] == "tool"
        if is_result:
            message = _tool_result_to_user(message)
            if following is None or following["role"] == "assistant":
                message["content"] += f"\n{_AFTER_RESULTS}"
        elif calls := message.get("tool_calls"):
            written = [f"<tool_call>\n{_dumps(each['function'])}\n</tool_call>" for each in calls]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [message["content"], *written]))
        if after_result and message["role"] == "user":  # Many templates require alternating roles.
            runs[-1].append(message)
        else:
            runs.append([message])
        after_result = is_result
    plain = [run[0] | {"content": "\n".join(message["content"] for message in run)} for run in runs]
    return describe_tools(plain, tools, _HERMES_EXAMPLE)


def describe_tools(chat: Chat, tools: list[TemplateTool], example: str) -> Chat:
    """List the tools in the system prompt, with an example of a call."""
    if not tools:
        return chat
    for sentinel, words in _EXAMPLE_WORDS.items():
        example = example.replace(sentinel, words)
    functions = "\n".join(_dumps(tool["function"]) for tool in tools)
    text = _TOOL_INSTRUCTIONS.format(functions=functions, example=example)
    if chat and chat[0]["role"] == "system":
        text, chat = f"{chat[0]['content']}\n\n{text}", chat[1:]
    return _prepend_text(chat, text, role="system")


def _calls_as_text(chat: Chat) -> Chat:
    return tools_as_text(chat, [])


# All repairs, in the order in which they are applied. None of them loses any text.
_REPAIRS = (_calls_as_text, _system_to_user, _split_text_from_calls, _alternate_roles)
# The repairs to try for any failure, starting with the one that changes a chat least.
_GENERAL_REPAIRS = (_alternate_roles, _system_to_user, _calls_as_text)
_SYSTEM_MESSAGE, _TEXT_BESIDE_CALL = "a system message", "the text beside a tool call"
_CALL = "a tool call"
_SPECIFIC_REPAIRS: dict[str, list[Repair]] = {
    _SYSTEM_MESSAGE: [_system_to_user],
    _TEXT_BESIDE_CALL: [_split_text_from_calls],
    _CALL: [_split_text_from_calls],
}


def repair_chat(
    capabilities: TemplateCapabilities,
    chat: Chat,
    created: int,
    variables: dict[str, Any],
    *,
    has_tools: bool,
) -> Chat:
    """Add repairs until the template renders the whole chat.

    If no repair helps, raise the error that the original chat caused.
    """
    variables = variables | {"tools": [PROBE_TOOL]} if has_tools else variables
    chosen: set[Repair] = set()
    errors: list[Exception] = []
    preferred: list[Repair]
    while True:
        repaired = _apply_repairs(chat, chosen, capabilities)
        outline, labels = _outline(repaired)
        try:
            rendered = capabilities.template.render(
                _with_required_fields(outline, capabilities), created, **variables
            )
        except TemplateRenderError as error:
            errors.append(error)
            preferred = [] if capabilities.supports_system_role else [_system_to_user]
        else:
            found = set(_LABEL.findall(rendered))
            missing = [description for label, description in labels.items() if label not in found]
            if has_tools and PROBE_TOOL["function"]["name"] not in rendered:
                missing.append("the tools")
            if not missing:
                return _with_required_fields(repaired, capabilities)
            reason = f"The model's chat template leaves out {missing[0]}"
            errors.append(InvalidRequestError(reason, param="messages"))
            preferred = _SPECIFIC_REPAIRS.get(missing[0], [])
        untried = [each for each in (*preferred, *_GENERAL_REPAIRS) if each not in chosen]
        if not untried:
            raise errors[0]
        chosen.add(untried[0])


def _apply_repairs(chat: Chat, chosen: set[Repair], capabilities: TemplateCapabilities) -> Chat:
    for repair in _REPAIRS:
        chat = repair(chat) if repair in chosen else chat
    has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in chat)
    if has_parallel_calls and not capabilities.supports_parallel_calls:
        return [*_split_parallel_calls(chat)]
    return chat


def _with_required_fields(chat: Chat, capabilities: TemplateCapabilities) -> Chat:
    has_answer = any(message["role"] == "assistant" for message in chat)
    if has_answer and capabilities.requires_reasoning_content:
        blank = {"reasoning_content": ""}
        chat = [blank | message if message["role"] == "assistant" else message for message in chat]
    if syntax := capabilities.calls:
        chat = [capabilities.call_rendering.apply(m, syntax.template_arguments) for m in chat]
    return [*map(with_content_parts, chat)] if capabilities.requires_content_parts else chat


def _outline(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """Replace the chat's texts and arguments with labels. Also return each label's description."""
    labels: dict[str, str] = {}

    def label(description: str) -> str:
        labels[text := f"TEXT_{len(labels)}_"] = description
        return text

    outline = []
    for message in map(dict, chat):
        calls = message.get("tool_calls", [])
        if message["content"].strip():
            role = message["role"]
            description = _SYSTEM_MESSAGE if role in _SYSTEM_ROLES else f"a message from the {role}"
            message["content"] = label(_TEXT_BESIDE_CALL if calls else description)
        for key in message.keys() & {"reasoning_content", "thinking"}:
            message[key] = "Reasoning"  # Templates leave out past reasoning on purpose.
        if calls:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"a": label(_CALL)}}}
                for call in calls
            ]
        outline.append(message)
    return outline, labels
