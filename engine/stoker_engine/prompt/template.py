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

Turn = dict[str, Any]
"""A message, as templates take it."""

MAX_LOOKUPS = 5_000_000
"""Many templates go through the whole chat once for each message, which a long chat makes slow."""


class TemplateRefusedError(Exception):
    """A template failed on the chat that it was given, and may take it in another shape."""


class _Sandbox(SandboxedEnvironment):
    """Counts the fields that a template looks up, as a measure of its work."""

    work = threading.local()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count()
        return super().getitem(obj, argument)

    def _count(self) -> None:
        self.work.lookups = lookups = getattr(self.work, "lookups", 0) + 1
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
    def __init__(self, source: str, bos: str, eos: str) -> None:
        _Sandbox.work.lookups = 0
        try:
            self._template = _ENVIRONMENT.from_string(source, {"bos_token": bos, "eos_token": eos})
        except TemplateError as cause:
            raise InvalidRequestError(f"The model's chat template is broken: {cause}") from None
        self.source = source

    def render(self, messages: list[Turn], created: int, /, **variables: object) -> str:
        """The date comes from `created`, so that a resumed generation has the same prompt."""
        now = datetime.fromtimestamp(created)
        # FireFunction's template has its own names for the date and the tools, and needs both.
        fallbacks = {"datetime": now.isoformat(" "), "functions": ""}
        _Sandbox.work.lookups = 0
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
            raise TemplateRefusedError(textwrap.shorten(f"{cause!s:.400}", 200)) from None
