"""Converts the messages that real clients send back to ones that the strict request accepts.

A value of the wrong type is left as it is, so that validation reports it with its path.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from stoker.gateway.custom_tools import as_arguments
from stoker_protocol.requests import ImagePart, Message, TextPart

Ignore = Callable[..., None]
"""Reports the parts of a request that have no effect, as `Adapter.ignore` does."""

_UNSEEN_IMAGE = TextPart("[The image is left out, because the model cannot see images.]")
_COMMON_KEYS = frozenset({"role", "content", "name"})
_ASSISTANT_KEYS = _COMMON_KEYS | {"reasoning_content", "tool_calls"}
_TOOL_KEYS = _COMMON_KEYS | {"tool_call_id"}


class _Calls:
    """The tool calls of one assistant message, with which results that have no id are matched."""

    def __init__(self, names_by_id: dict[str, Any]) -> None:
        self.answered: set[str] = set()
        self._all = deque(names_by_id)
        self._by_name: dict[str, deque[str]] = defaultdict(deque)
        for call_id, name in names_by_id.items():
            self._by_name[repr(name)].append(call_id)

    def first_open(self, name: object) -> str:
        """Return the id of the first open call that has this name, or else of the first."""
        for ids in (self._by_name[repr(name)], self._all):
            while ids and ids[0] in self.answered:
                ids.popleft()
            if ids:
                return ids[0]
        return ""


def normalize_messages(messages: list[Any], ignore: Ignore) -> list[Any]:
    """Return a chat's messages with only Stoker's keys, and an id on each call and result."""
    result, calls = [], _Calls({})
    for at, message in enumerate(messages):
        if isinstance(message, dict):
            message, keys = {"content": ""} | message, _COMMON_KEYS
            if isinstance(parts := message["content"], list):
                message["content"] = [*map(_normalize_part, parts)]
            if message.get("role") == "assistant":
                calls, keys = _Calls(_normalize_answer(message, f"call_{at}")), _ASSISTANT_KEYS
            elif message.get("role") in ("tool", "function"):
                _normalize_result(message, calls)
                keys = _TOOL_KEYS
            ignore(*(f"messages.{key}" for key in message if key not in keys))
            message = {key: value for key, value in message.items() if key in keys}
        result.append(message)
    return result


def keep_orphan_results(messages: list[Message]) -> list[Message]:
    """Turn each tool result whose call has been trimmed from the chat into a user's text."""
    call_ids: set[str | None] = set()
    result = []
    for message in messages:
        call_ids.update(call.id for call in message.tool_calls)
        if message.role == "tool" and message.tool_call_id not in call_ids:
            heading = TextPart(f"The result of an earlier call to {message.name or 'a tool'}:")
            message = Message("user", [heading, *message.parts])
        result.append(message)
    return result


def results_with_images(messages: list[Message]) -> list[Message]:
    results = (each for each in messages if each.role == "tool")
    return [each for each in results if ImagePart in map(type, each.parts)]


def leave_out_images(results: list[Message]) -> None:
    """Tell a text-only model of a tool's image, as a refusal would end an agent's session."""
    for each in results:
        each.content = [_UNSEEN_IMAGE if isinstance(p, ImagePart) else p for p in each.parts]


def _normalize_part(part: Any) -> Any:
    match part:
        case (
            str(text)
            | {"type": "input_text" | "output_text", "text": text}
            | {"type": "refusal", "refusal": text}
        ):
            return {"type": "text", "text": text}
    return part


def _normalize_answer(message: dict[str, Any], id_prefix: str) -> dict[str, Any]:
    """Normalize an assistant message in place, and return the names of its calls by id."""
    if "refusal" in message and not message["content"]:
        message["content"] = message.pop("refusal")
    if isinstance(message["content"], list):
        _move_reasoning_parts(message)
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": message.pop("function_call")}]
    names = {}
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [
            _normalize_call(call, f"{id_prefix}_{at}") for at, call in enumerate(calls)
        ]
        for call in message["tool_calls"]:
            match call:
                case {"id": str(call_id), "function": {"name": name}}:
                    names[call_id] = name
    return names


def _move_reasoning_parts(message: dict[str, Any]) -> None:
    """A chat that began with another provider can have its reasoning among the content's parts."""
    kept, thoughts = [], []
    for part in message["content"]:
        match part:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "reasoning", "text": str(text)}:
                thoughts.append(text)
            case _:
                kept.append(part)
    message["content"] = kept
    message["reasoning_content"] = message.get("reasoning_content") or "\n".join(thoughts)


def _normalize_call(call: Any, default_id: str) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
            function = {"name": name, "arguments": as_arguments(text)}
        case {"function": dict(given)}:
            function = given | {"arguments": _as_text(given.get("arguments") or "")}
        case _:
            return call
    return {"id": call.get("id") or default_id, "function": function}


def _normalize_result(message: dict[str, Any], calls: _Calls) -> None:
    message["role"] = "tool"
    if not isinstance(message["content"], list):
        message["content"] = _as_text(message["content"])
    if not message.get("tool_call_id"):
        message["tool_call_id"] = calls.first_open(message.get("name"))
    calls.answered.add(str(message["tool_call_id"]))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
