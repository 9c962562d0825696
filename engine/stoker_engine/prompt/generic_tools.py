"""Tools for a template that knows none: they go in the system prompt, and calls are Hermes's."""

import json
from functools import partial

from stoker_engine.prompt.reshaping import as_user_turn, with_system
from stoker_engine.prompt.template import Turn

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
