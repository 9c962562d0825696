"""Reshapes a chat that OpenAI's API allows, and that some template would refuse or cut.

Tools for a template that knows none: they go in the system prompt, and calls are Hermes's.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, takewhile

from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.template import Turn

INSTRUCTING = ("system", "developer")
# What a side says where the template insists that it speaks.
_FILLERS = {"user": "Continue.", "assistant": "OK."}


def with_system(turns: list[Turn], text: str, *, role: str) -> list[Turn]:
    """Put instructions first, joined to the first turn if that has their role."""
    if turns and turns[0]["role"] == role:
        return [turns[0] | {"content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]
    return [{"role": role, "content": text}, *turns]


def with_instructions_placed(turns: list[Turn], capabilities: TemplateCapabilities) -> list[Turn]:
    """Those at the start become one. A later one joins the next user turn if it must."""
    leading = [*takewhile(lambda turn: turn["role"] in INSTRUCTING, turns)]
    rest = turns[len(leading) :]
    if any(turn["role"] in INSTRUCTING for turn in rest) and not capabilities.takes_later_system:
        rest = with_instructions_from_user(rest)
    joined = "\n\n".join(each["content"] for each in leading)
    return [leading[0] | {"content": joined}, *rest] if leading else rest


def with_instructions_from_user(turns: list[Turn]) -> list[Turn]:
    """Each run of instructions joins the user turn that follows it, or else becomes one."""
    result: list[Turn] = []
    texts: list[str] = []
    for turn in turns:
        if turn["role"] in INSTRUCTING:
            texts.append(turn["content"])
        else:
            result += with_system([turn], "\n\n".join(texts), role="user") if texts else [turn]
            texts = []
    return result + with_system([], "\n\n".join(texts), role="user") if texts else result


def one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Each call of a turn gets a turn of its own, followed by its result."""
    for turn, results in _with_results(turns):
        if len(calls := turn.get("tool_calls", [])) < 2:
            yield from (turn, *results)
            continue
        by_id: dict[str, deque[Turn]] = defaultdict(deque)
        for result in results:
            by_id[result["tool_call_id"]].append(result)
        for at, call in enumerate(calls):
            yield (_emptied(turn) if at else turn) | {"tool_calls": [call]}
            if waiting := by_id[call["id"]]:
                yield waiting.popleft()
        yield from chain.from_iterable(by_id.values())


def with_texts_before_calls(turns: list[Turn]) -> list[Turn]:
    """For a template that leaves out what the assistant says beside a call."""
    result = []
    for turn in turns:
        if turn.get("tool_calls") and turn["content"].strip():
            result.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = _emptied(turn) | {"tool_calls": turn["tool_calls"]}
        result.append(turn)
    return result


def alternating(turns: list[Turn]) -> list[Turn]:
    """For a template that wants the user to begin, and then the two sides to take turns.

    Calls and their results do not count as turns, as in Mistral's templates.
    """
    leading = [*takewhile(lambda turn: turn["role"] in INSTRUCTING, turns)]
    rest = _joined([*_without_strays(with_instructions_from_user(turns[len(leading) :]))])
    if not rest:
        return with_instructions_from_user(leading) or [_filler("user")]
    result, spoke_last = leading, None
    for turn in rest:
        role = turn["role"]
        speaks = role != "tool" and not turn.get("tool_calls")
        if (speaks and role == spoke_last) or (spoke_last is None and role != "user"):
            spoke_last = "assistant" if role == "user" else "user"
            result.append(_filler(spoke_last))
        result.append(turn)
        spoke_last = role if speaks else spoke_last
    return result


def as_user_turn(result: Turn) -> Turn:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _without_strays(turns: list[Turn]) -> Iterator[Turn]:
    """Drop empty answers, and have the user give the results that do not follow a call."""
    for turn, results in _with_results(turns):
        if turn.get("tool_calls"):
            yield from (turn, *results)
            continue
        if turn["role"] != "assistant" or turn["content"].strip():
            yield turn
        yield from map(as_user_turn, results)


def _joined(turns: list[Turn]) -> list[Turn]:
    """Consecutive texts of one side become one turn."""
    result: list[Turn] = []
    for (role, calls), group in groupby(turns, lambda turn: (turn["role"], "tool_calls" in turn)):
        run = [*group]
        if calls or role == "tool":
            result += run
        else:
            result.append(run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)})
    return result


def _with_results(turns: list[Turn]) -> list[tuple[Turn, list[Turn]]]:
    """Each turn, with the tool results that come straight after it."""
    groups: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn["role"] == "tool" and groups:
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    return groups


def _emptied(turn: Turn) -> Turn:
    return {"role": "assistant"} | {k: "" for k in ("content", "reasoning_content") if k in turn}


def _filler(role: str) -> Turn:
    return {"role": role, "content": _FILLERS[role]}


_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, reply in this form, and wait for the result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If you need no function, just answer."""

_dumps = partial(json.dumps, ensure_ascii=False)


def with_generic_tools(turns: list[Turn], tools: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            turn = as_user_turn(turn)
        elif calls := turn.get("tool_calls"):
            written = [f"<tool_call>\n{_dumps(each['function'])}\n</tool_call>" for each in calls]
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = "\n".join(filter(None, [turn["content"], *written]))
        if after_result and turn["role"] == "user":  # Many templates insist that roles alternate.
            runs[-1].append(turn)
        else:
            runs.append([turn])
        after_result = is_result
    plain = [run[0] | {"content": "\n".join(turn["content"] for turn in run)} for run in runs]
    if not tools:
        return plain
    text = _INSTRUCTIONS.format(functions="\n".join(_dumps(tool["function"]) for tool in tools))
    if plain[0]["role"] == "system":
        text = f"{plain.pop(0)['content']}\n\n{text}"
    return with_system(plain, text, role="system")
