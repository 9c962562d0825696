"""Renders a model's chat template, in the Jinja dialect that transformers defines."""

import json
import textwrap
import threading
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from stoker_protocol.errors import InvalidRequestError, RequestTooLargeError

TemplateMessage = dict[str, Any]
"""A chat message, as the dict that templates receive."""
Chat = list[TemplateMessage]
TemplateTool = dict[str, Any]
"""A tool or its function, as the dict that templates receive."""

MAX_LOOKUPS = 5_000_000
"""Bounds one rendering. Many templates take time that is quadratic in the number of messages."""


class TemplateRenderError(Exception):
    """A template failed to render a chat. It may still accept the chat in another form."""


class _Sandbox(SandboxedEnvironment):
    """A Jinja sandbox that limits a template's work by counting attribute and item lookups."""

    counter = threading.local()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count()
        return super().getitem(obj, argument)

    def _count(self) -> None:
        self.counter.lookups = lookups = getattr(self.counter, "lookups", 0) + 1
        if lookups > MAX_LOOKUPS:
            message = (
                f"The model's chat template needs more than the limit of {MAX_LOOKUPS} steps for"
                " this chat. Send fewer messages."
            )
            raise RequestTooLargeError(message, param="messages", limit=MAX_LOOKUPS)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception


class ChatTemplate:
    """A compiled Jinja chat template."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        _Sandbox.counter.lookups = 0
        try:
            self._template = _ENVIRONMENT.from_string(source, {"bos_token": bos, "eos_token": eos})
        except TemplateError as cause:
            raise InvalidRequestError(f"The model's chat template is broken: {cause}") from None
        self.source = source

    def render(self, messages: Chat, created: int, /, **variables: object) -> str:
        """Render a chat. The date comes from `created`, so that a replay gets the same prompt."""
        now = datetime.fromtimestamp(created)
        # FireFunction's template has its own names for the date and the tools, and needs both.
        fallbacks = {"datetime": now.isoformat(" "), "functions": ""}
        _Sandbox.counter.lookups = 0
        try:
            return self._template.render(
                fallbacks | variables,
                messages=messages,
                add_generation_prompt=True,
                strftime_now=now.strftime,
            )
        except RequestTooLargeError:
            raise
        except Exception as cause:  # A template is a program, and can fail in any way.
            raise TemplateRenderError(textwrap.shorten(f"{cause!s:.400}", 200)) from None
