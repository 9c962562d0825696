"""Reads the chat's messages, with line editing. Its history is never written to disk."""

import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

_FENCE = '"""'
_keys = KeyBindings()


@_keys.add("enter")
def _send_unless_fenced(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.text.startswith(_FENCE) and buffer.text.count(_FENCE) == 1:
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


class Editor:
    def __init__(self, commands: list[str]) -> None:
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            placeholder=[("fg:ansibrightblack", "Send a message (/? for help)")],
            key_bindings=_keys,
            completer=WordCompleter(commands, sentence=True),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
        )

    def read(self) -> str:
        """Ctrl-C raises KeyboardInterrupt, and Ctrl-D EOFError."""
        return self._session.prompt()
