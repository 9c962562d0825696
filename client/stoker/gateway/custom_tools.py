"""OpenAI's custom tools, whose input is free text instead of JSON arguments.

Local models are trained only to call functions. So a custom tool becomes a function with one string
argument, and the text of that argument is the tool's input.
"""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Any

from stoker_protocol.formats import GRAMMAR_KEYWORD

_KEY = "input"
# What precedes the input in a call's arguments. The grammar allows no other key.
_OPENING = re.compile(r'[^:]*:\s*"')
# A JSON string's text, up to its closing quote or to an escape that is still incomplete.
_COMPLETE_TEXT = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[0-9a-fA-F]{4})*+')


def as_function(
    name: object, description: object, grammar: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the entry of `tools` for a custom tool. `grammar` has `syntax` and `definition`."""
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as raw text."}
    if grammar is not None:
        text[GRAMMAR_KEYWORD] = {key: grammar.get(key) for key in ("syntax", "definition")}
    parameters = {"type": "object", "properties": {_KEY: text}, "required": [_KEY]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def as_arguments(text: str) -> str:
    """Return the function arguments that stand for a custom tool's input."""
    return json.dumps({_KEY: text}, ensure_ascii=False)


def input_of(arguments: str) -> str:
    """Return the input in a call's arguments, which may have been cut short."""
    return InputDecoder().feed(arguments)


class InputDecoder:
    """Extracts one call's input from its arguments as they are streamed."""

    def __init__(self) -> None:
        self._pending, self._opened = "", False
        # The two escapes of a surrogate pair can arrive in different pieces.
        self._utf16 = codecs.getincrementaldecoder("utf-16-le")("replace")

    def feed(self, arguments: str) -> str:
        """Return the text that this piece of the arguments adds to the input."""
        self._pending += arguments
        if not self._opened and (opening := _OPENING.match(self._pending)):
            self._pending, self._opened = self._pending[opening.end() :], True
        if not (self._opened and (complete := _COMPLETE_TEXT.match(self._pending))):
            return ""
        self._pending = self._pending[complete.end() :]
        text = json.loads(f'"{complete[0]}"', strict=False)
        return self._utf16.decode(text.encode("utf-16-le", "surrogatepass"))
