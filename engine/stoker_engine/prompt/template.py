"""Renders a model's chat template, in the Jinja dialect that transformers defines."""

import json
import re
import textwrap
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from stoker_engine.prompt.sandbox import CHAT_LIMITS, LimitedSandbox, RenderLimits
from stoker_protocol.errors import InvalidRequestError, RequestTooLargeError

TemplateMessage = dict[str, Any]
"""A chat message, as the dict that templates receive."""
Chat = list[TemplateMessage]
TemplateTool = dict[str, Any]
"""A tool or its function, as the dict that templates receive."""

CACHED_TEMPLATES = 64
"""How many templates stay compiled and probed."""


class TemplateRenderError(Exception):
    """A template failed to render a chat. It may still accept the chat in another form."""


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


_ENVIRONMENT = LimitedSandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception


@lru_cache(CACHED_TEMPLATES)
def _compile(source: str) -> Template:
    try:
        return _ENVIRONMENT.compile_with_limits(source)
    except TemplateSyntaxError as cause:
        reason = f"line {cause.lineno}: {cause.message!s:.200}"
    except (RecursionError, SyntaxError):  # Python's own compiler limits the nesting of blocks.
        reason = "it is nested too deeply, or has a misplaced `break` or `continue`"
    raise InvalidRequestError(f"The chat template is broken: {reason}", param="chat_template")


class ChatTemplate:
    """A compiled Jinja chat template, with the limits on each rendering."""

    def __init__(self, source: str, bos: str, eos: str, limits: RenderLimits = CHAT_LIMITS) -> None:
        self._template, self._limits = _compile(source), limits
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self.source = source
        self._ignores_tools = not re.search(r"\btools\b", source)

    def render(self, messages: Chat, created: int, /, **variables: object) -> str:
        """Render a chat. The date comes from `created`, so that a replay gets the same prompt."""
        now = datetime.fromtimestamp(created)
        # FireFunction's template has its own names for the date and the tools, and needs both.
        reads_functions = variables.get("tools") and self._ignores_tools
        functions = _to_json(variables["tools"], indent=2) if reads_functions else ""
        fallbacks = {"datetime": now.isoformat(" "), "functions": functions}
        _ENVIRONMENT.begin_rendering(self._limits)
        try:
            return self._template.render(
                self._tokens | fallbacks | {"add_generation_prompt": True} | variables,
                messages=messages,
                strftime_now=now.strftime,
            )
        except RequestTooLargeError:
            raise
        except Exception as cause:  # A template is a program, and can fail in any way.
            raise TemplateRenderError(textwrap.shorten(f"{cause!s:.400}", 200)) from None
