"""Assistant prefill: ends a prompt inside the last assistant message, for the model to continue.

The earlier messages are rendered as for a new answer, and the message's text is appended to that.
So the template cannot trim or close the text, and the prompt is one that the model could have
produced itself. The template only supplies the markers that go in front of the text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from stoker_engine.parsing.output_parser import ParserState, initial_state
from stoker_engine.parsing.syntax import THINK, ReasoningSyntax
from stoker_engine.prompt.special_tokens import CONTENT_MARKER, REASONING_MARKER
from stoker_engine.prompt.template import TemplateMessage
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import ChatCompletionRequest, TextPart

RenderAnswer = Callable[[TemplateMessage], str]
"""Renders the chat with this message at its end. The result is empty if the template fails."""


@dataclass(frozen=True)
class Prefill:
    """The start of an answer."""

    reasoning: str
    content: str | None
    """None if the answer is still in its reasoning."""

    @classmethod
    def of(cls, body: ChatCompletionRequest, syntax: ReasoningSyntax | None) -> Self | None:
        """Read a request's prefill. The reasoning may be inline, as in `<think>Let me see`."""
        if not body.continue_final_message:
            return None
        message = body.messages[-1]
        text = "\n".join(part.text for part in message.parts if isinstance(part, TextPart))
        if message.reasoning_content:
            return cls(message.reasoning_content, text or None)
        if syntax and text.lstrip().startswith((syntax.open, syntax.close)):
            inside = text.lstrip().removeprefix(syntax.open).lstrip("\n")
            reasoning, closed, rest = inside.partition(syntax.close)
            content = rest.lstrip("\n").removeprefix(syntax.answer_prefix)
            return cls(reasoning.rstrip("\n"), content) if closed else cls(reasoning, None)
        return cls("", text) if text else None

    @property
    def continued_text(self) -> str:
        return self.reasoning if self.content is None else self.content

    def append_to(
        self,
        prompt: str,
        syntax: ReasoningSyntax | None,
        render: RenderAnswer,
        escape: Callable[[str], str],
    ) -> str:
        """Append the prefill to the prompt of a new answer."""
        if self.content is None:
            return _start_reasoning(prompt, syntax, render) + escape(self.reasoning)
        can_reason = initial_state(syntax, prompt) is not ParserState.ANSWERING
        reasoning = escape(self.reasoning) if can_reason else ""
        start = _start_content(prompt, syntax, render, after_reasoning=bool(reasoning))
        return start.replace(REASONING_MARKER, reasoning) + escape(self.content)


def _start_reasoning(prompt: str, syntax: ReasoningSyntax | None, render: RenderAnswer) -> str:
    """Return the prompt up to the first character of the reasoning."""
    state = initial_state(syntax, prompt)
    if syntax is None or state is ParserState.ANSWERING:
        cause = "this model has no reasoning"
        cause = "thinking is off. Set `reasoning_effort` to turn it on" if syntax else cause
        message = f"The last message's reasoning cannot be continued, since {cause}"
        raise InvalidRequestError(message, param="messages")
    if state is ParserState.REASONING:
        return prompt
    start, found, _ = _up_to_content(prompt, render, reasons=True).partition(REASONING_MARKER)
    if found and initial_state(syntax, start) is ParserState.REASONING:
        return start
    needs_newline = syntax is THINK or syntax.open[-1].isalpha()
    return prompt + syntax.open + "\n" * needs_newline


def _start_content(
    prompt: str, syntax: ReasoningSyntax | None, render: RenderAnswer, *, after_reasoning: bool
) -> str:
    """Return the prompt up to the content, with `REASONING_MARKER` where reasoning belongs."""
    start = "" if after_reasoning else _up_to_content(prompt, render, reasons=False)
    if start and initial_state(syntax, start) is not ParserState.REASONING:
        return start
    if syntax is None:
        return prompt
    if not after_reasoning and initial_state(syntax, prompt) is not ParserState.REASONING:
        return prompt.removesuffix(syntax.answer_prefix) + syntax.answer_prefix
    if REASONING_MARKER in (start := _up_to_content(prompt, render, reasons=True)):
        return start
    # Many templates never render reasoning, because they drop it from earlier turns.
    close = f"\n{syntax.close}\n\n" if syntax is THINK else syntax.close + syntax.answer_prefix
    return _start_reasoning(prompt, syntax, render) + REASONING_MARKER + close


def _up_to_content(prompt: str, render: RenderAnswer, *, reasons: bool) -> str:
    """Return how the template starts an answer, or "" if that does not extend the prompt."""
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), REASONING_MARKER)
    message = {"role": "assistant", "content": CONTENT_MARKER, "reasoning_content": ""}
    start, found, _ = render(message | reasoning if reasons else message).partition(CONTENT_MARKER)
    return start if found and start.startswith(prompt) else ""
