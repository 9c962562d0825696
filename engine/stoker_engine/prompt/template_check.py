"""Tries out a `chat_template` override on short chats, before any request depends on it."""

from functools import lru_cache

from stoker_engine.prompt.capabilities import PROBE_TOOL, TemplateCapabilities
from stoker_engine.prompt.chat import render_chat
from stoker_engine.prompt.sandbox import RenderLimits
from stoker_engine.prompt.template import CACHED_TEMPLATES, ChatTemplate
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError, RequestTooLargeError
from stoker_protocol.requests import ChatCompletionRequest

# A real template needs a small fraction of these for the chats below.
_LIMITS = RenderLimits(
    steps=20_000,
    length=500_000,
    advice="The chat is a short sample, so look for a runaway loop or recursion in the template.",
    param="chat_template",
)
_QUESTION = {"role": "user", "content": "Question"}
_CALL = {"id": "123456789", "function": {"name": PROBE_TOOL["function"]["name"], "arguments": "{}"}}
_EVERY_ROLE = [
    {"role": "system", "content": "Rules"},
    _QUESTION,
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "Result"},
    {"role": "assistant", "content": "Answer", "reasoning_content": "Thought"},
    _QUESTION,
]


@lru_cache(CACHED_TEMPLATES)
def check_template(source: str) -> None:
    """Raise unless the template compiles, renders a user's message and stays within its limits."""
    capabilities = TemplateCapabilities(ChatTemplate(source, "<s>", "</s>", _LIMITS), ())

    def refusal(**request: object) -> str | None:
        try:
            render_chat(validate(request, ChatCompletionRequest), 0, capabilities, lambda t, _: t)
        except RequestTooLargeError as cause:
            raise InvalidRequestError(cause.message, **cause.details) from None
        except InvalidRequestError as cause:
            return cause.message
        return None

    if reason := refusal(messages=[_QUESTION]):
        message = f"`chat_template` cannot render a chat of one user message. {reason}"
        raise InvalidRequestError(message, param="chat_template")
    # A template may refuse these, as a model's own may. Only the limits are checked here.
    refusal(messages=_EVERY_ROLE, tools=[PROBE_TOOL], reasoning_effort="high")
    refusal(messages=_EVERY_ROLE, reasoning_effort="none")
