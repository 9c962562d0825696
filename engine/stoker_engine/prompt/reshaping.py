"""Reshapes a chat that OpenAI's API allows, and that some template would refuse or cut."""

import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from stoker_engine.prompt.habits import Habits
from stoker_engine.prompt.template import Turn

_INSTRUCTING = ("system", "developer")


def with_system(turns: list[Turn], text: str, *, role: str) -> list[Turn]:
    """Put instructions first, joined to the first turn if that has their role."""
    if turns and turns[0]["role"] == role:
        return [turns[0] | {"content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]
    return [{"role": role, "content": text}, *turns]


def with_instructions_placed(turns: list[Turn], habits: Habits) -> list[Turn]:
    """Those at the start become one. A later one joins the next user turn if it must."""
    leading = [*takewhile(lambda turn: turn["role"] in _INSTRUCTING, turns)]
    rest = turns[len(leading) :]
    for at in reversed(range(len(rest))):
        if rest[at]["role"] in _INSTRUCTING and not habits.takes_later_system:
            rest[at : at + 2] = with_system(rest[at + 1 : at + 2], rest[at]["content"], role="user")
    joined = "\n\n".join(each["content"] for each in leading)
    return [leading[0] | {"content": joined}, *rest] if leading else rest


def one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Each further call of a turn gets its own, just before its result."""
    waiting: dict[str, Turn] = {}
    for turn in turns:
        if call := waiting.pop(turn.get("tool_call_id", ""), None):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        calls = turn.get("tool_calls", [])
        waiting |= {call["id"]: call for call in calls[1:]}
        yield turn | {"tool_calls": calls[:1]} if calls else turn


def with_results_answered(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates refuse a user's turn straight after a tool's."""
    bridged: list[Turn] = []
    for turn in turns:
        if turn["role"] == "user" and bridged and bridged[-1]["role"] == "tool":
            bridged.append({"role": "assistant", "content": "OK."})
        bridged.append(turn)
    return bridged


def simplified(value: Any) -> Any:
    """Tools for a template that trips on a list of types, or on a default that is no string."""
    if isinstance(value, list):
        return [*map(simplified, value)]
    if not isinstance(value, dict):
        return value
    plain = {key: simplified(each) for key, each in value.items()}
    if isinstance(kinds := value.get("type"), list):
        plain["type"] = next((each for each in kinds if each != "null"), "string")
    if not isinstance(value.get("default", ""), str | dict):
        plain["default"] = json.dumps(value["default"])
    return plain
