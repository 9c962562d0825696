"""Finds a shape of a chat that its template takes, and of which it leaves nothing out.

Each shape is tried as an outline, in which every text and call is replaced by a numbered label.
The labels that are missing from the result say what the template left out, and so what to repair.
"""

import re
from collections.abc import Callable
from typing import Any

from stoker_engine.prompt.capabilities import PROBE_TOOL, TemplateCapabilities, as_parts
from stoker_engine.prompt.reshaping import (
    INSTRUCTING,
    alternating,
    one_call_each,
    with_generic_tools,
    with_instructions_from_user,
    with_texts_before_calls,
)
from stoker_engine.prompt.template import TemplateRefusedError, Turn
from stoker_protocol.errors import InvalidRequestError

Repair = Callable[[list[Turn]], list[Turn]]

_LABEL = re.compile(r"TEXT_\d+_")


def _with_calls_as_text(turns: list[Turn]) -> list[Turn]:
    return with_generic_tools(turns, [])


# In the order in which they are applied. None of them loses any text.
_REPAIRS = (_with_calls_as_text, with_instructions_from_user, with_texts_before_calls, alternating)
# In the order in which they are tried, from the one that changes a chat least.
_FOR_ANY_FAULT = (alternating, with_instructions_from_user, _with_calls_as_text)
_SYSTEM, _BESIDE_A_CALL = "a system message", "the text beside a tool call"
_FIRST_FOR: dict[str, list[Repair]] = {
    _SYSTEM: [with_instructions_from_user],
    _BESIDE_A_CALL: [with_texts_before_calls],
}


def shaped_for(
    capabilities: TemplateCapabilities,
    turns: list[Turn],
    created: int,
    variables: dict[str, Any],
    *,
    has_tools: bool,
) -> list[Turn]:
    """Raises what the template said of the chat as it was given, if no repair helps."""
    variables = variables | {"tools": [PROBE_TOOL]} if has_tools else variables
    chosen: set[Repair] = set()
    faults: list[Exception] = []
    while True:
        shaped = _repaired(turns, chosen, capabilities)
        outline, labels = _outline(shaped)
        try:
            rendered = capabilities.template.render(
                _finished(outline, capabilities), created, **variables
            )
        except TemplateRefusedError as refusal:
            faults.append(refusal)
            remedies = [] if capabilities.takes_system else _FIRST_FOR[_SYSTEM]
        else:
            found = set(_LABEL.findall(rendered))
            missing = [what for label, what in labels.items() if label not in found]
            if has_tools and PROBE_TOOL["function"]["name"] not in rendered:
                missing.append("the tools")
            if not missing:
                return _finished(shaped, capabilities)
            message = f"The model's chat template leaves out {missing[0]}"
            faults.append(InvalidRequestError(message, param="messages"))
            remedies = _FIRST_FOR.get(missing[0], [])
        if not (untried := [each for each in (*remedies, *_FOR_ANY_FAULT) if each not in chosen]):
            raise faults[0]
        chosen.add(untried[0])


def _repaired(
    turns: list[Turn], chosen: set[Repair], capabilities: TemplateCapabilities
) -> list[Turn]:
    for repair in _REPAIRS:
        turns = repair(turns) if repair in chosen else turns
    has_parallel_calls = any(len(turn.get("tool_calls", ())) > 1 for turn in turns)
    if has_parallel_calls and not capabilities.takes_parallel_calls:
        return [*one_call_each(turns)]
    return turns


def _finished(turns: list[Turn], capabilities: TemplateCapabilities) -> list[Turn]:
    if any(turn["role"] == "assistant" for turn in turns) and capabilities.needs_reasoning:
        blank = {"reasoning_content": ""}
        turns = [blank | turn if turn["role"] == "assistant" else turn for turn in turns]
    return [*map(as_parts, turns)] if capabilities.wants_parts else turns


def _outline(turns: list[Turn]) -> tuple[list[Turn], dict[str, str]]:
    """The chat with labels for its texts and arguments, and what each label stands for."""
    labels: dict[str, str] = {}

    def label(what: str) -> str:
        labels[text := f"TEXT_{len(labels)}_"] = what
        return text

    outline = []
    for turn in map(dict, turns):
        calls = turn.get("tool_calls", [])
        if turn["content"].strip():
            what = _SYSTEM if turn["role"] in INSTRUCTING else f"a message from the {turn['role']}"
            turn["content"] = label(_BESIDE_A_CALL if calls else what)
        for key in turn.keys() & {"reasoning_content", "thinking"}:
            turn[key] = "Reasoning"  # Templates leave out past reasoning on purpose.
        if calls:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"a": label("a tool call")}}}
                for call in calls
            ]
        outline.append(turn)
    return outline, labels
