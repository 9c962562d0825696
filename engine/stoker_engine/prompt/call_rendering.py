"""Gives an assistant's tool calls the form in which a chat template renders them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker_engine.prompt.template import TemplateMessage, TemplateTool

CallWriter = Callable[[list[TemplateTool]], str]
"""Writes calls, each of which has a `name` and `arguments`, in a model's own syntax."""

_dumps = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class CallRendering:
    """What a template needs in order to render an assistant's calls."""

    arguments_as_text: bool = False
    """Whether arguments must be JSON text instead of a dict."""
    null_content: bool = False
    """Whether empty content must be None."""
    writer: CallWriter | None = None
    """Writes the calls into the content, if the template ignores `tool_calls`."""

    def apply(
        self,
        message: TemplateMessage,
        convert: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> TemplateMessage:
        """Return the message in this form. `convert` is applied to each call's arguments."""
        if not (calls := message.get("tool_calls")):
            return message
        if self.writer:
            content = message["content"] + self.writer([each["function"] for each in calls])
            return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}

        def converted(function: TemplateTool) -> TemplateTool:
            values = convert(function["arguments"])
            return function | {"arguments": _dumps(values) if self.arguments_as_text else values}

        return message | {
            "content": message["content"] or (None if self.null_content else ""),
            "tool_calls": [each | {"function": converted(each["function"])} for each in calls],
        }


def _lfm2_calls(functions: list[TemplateTool]) -> str:
    def call(function: TemplateTool) -> str:
        arguments = (f"{key}={_python(each)}" for key, each in function["arguments"].items())
        return f"{function['name']}({', '.join(arguments)})"

    return f"<|tool_call_start|>[{', '.join(map(call, functions))}]<|tool_call_end|>"


def _python(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else _dumps(value)


def _granite_calls(functions: list[TemplateTool]) -> str:
    return f"<|tool_call|>{_dumps(functions)}"


# These templates list the tools, but expect earlier calls to be part of the content. Each writer is
# keyed by a text that identifies its templates.
_WRITERS: dict[str, CallWriter] = {
    "List of tools: <|tool_list_start|>[": _lfm2_calls,
    "List of tools: [": _lfm2_calls,
    "<|tool_call|> followed by a JSON list": _granite_calls,
}


def candidate_renderings(template_source: str) -> list[CallRendering]:
    """Return the forms to try with a template, starting with the usual one."""
    return [
        *(CallRendering(text, null) for null in (False, True) for text in (False, True)),
        *(CallRendering(writer=each) for key, each in _WRITERS.items() if key in template_source),
    ]
