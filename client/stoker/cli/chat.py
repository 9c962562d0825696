"""The interactive chat of `stoker run`: its line editor and its slash commands."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

import stoker
from stoker.cli import clients, terminal
from stoker.cli.answer import AnswerPrinter, StartStream
from stoker.cli.options import parse_assignment
from stoker.cli.prompt import find_image, message_content
from stoker.cli.store import describe_model
from stoker.config import paths

_FENCE = '"""'
_KEYS_HELP = f"""\
Ctrl-C stops an answer, and Ctrl-D exits. To send several lines, paste them,
put them between {_FENCE} and {_FENCE}, or press Alt-Enter for each new line."""
_EXCERPT_CHARACTERS = 30
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}


class _SlashCommand(NamedTuple):
    """One of the chat's commands. `argument` is its placeholder in the help, if it takes one."""

    action: Callable[..., object]
    help: str
    argument: str = ""


class InteractiveChat:
    """A read-answer loop over one conversation, which drops old turns when the context fills."""

    def __init__(
        self,
        client: stoker.Client,
        printer: AnswerPrinter,
        system: str | None,
        images: list[Path],
        defaults: dict[str, Any],
        model: str,
        options: dict[str, Any],
    ) -> None:
        """`defaults` go with each turn, and `options` are those that `model` was loaded with."""
        self._model, self._options = model, options
        self._printer, self._system, self._pending_images = printer, system, images
        self._client, self._defaults = client, defaults
        self._dropped: list[dict[str, Any]] = []
        self._conversation = self._new_conversation()
        self._commands = {
            "/clear": _SlashCommand(self._clear, "Clear the chat"),
            "/retry": _SlashCommand(self._retry, "Answer the last message again"),
            "/system": _SlashCommand(self._set_system, "Restart with this system prompt", "TEXT"),
            "/image": _SlashCommand(self._attach, "Send an image with the next message", "FILE"),
            "/save": _SlashCommand(self._save, "Save the chat to a file", "FILE"),
            "/load": _SlashCommand(self._load, "Continue a saved chat", "FILE"),
            "/set": _SlashCommand(self._set_option, "Set a load or sampling option", "NAME VALUE"),
            "/show": _SlashCommand(self._show, "Describe the model and the options that are set"),
            "/stats": _SlashCommand(self._toggle_stats, "Show or hide token counts and speeds"),
            "/help": _SlashCommand(self._help, "Show this help"),
            "/bye": _SlashCommand(self._exit, "Exit"),
        }

    def run(self) -> None:
        editor = _line_editor(list(self._commands))
        while True:
            try:
                self._handle_input(editor.prompt())
            except EOFError:
                return
            except KeyboardInterrupt:
                terminal.print_note("Use Ctrl-D or /bye to exit.")
            except (stoker.StokerError, OSError) as error:
                terminal.print_error(error)

    def _new_conversation(self) -> stoker.Conversation:
        return self._client.conversation(
            self._system, overflow="slide", on_dropped=self._dropped.extend, **self._defaults
        )

    def _handle_input(self, line: str) -> None:
        if command := re.fullmatch(r"(/[\w?]*)(?:\s+(.*))?", line.strip(), re.DOTALL):
            self._run_command(command[1], command[2])
        elif line.strip():
            fenced = re.fullmatch(rf"(?s){_FENCE}\n?(.*?)\s*{_FENCE}\s*", line)
            text = fenced[1] if fenced and line.count(_FENCE) == 2 else line
            content, self._pending_images = message_content(text, self._pending_images), []
            self._answer(partial(self._conversation.stream, content))

    def _run_command(self, name: str, argument: str | None) -> None:
        if (command := self._commands.get(_ALIASES.get(name, name))) is None:
            raise stoker.ConfigError(f"There is no command {name}. /help lists them.")
        if bool(argument) != bool(command.argument):
            raise stoker.ConfigError(f"Usage: {name} {command.argument}".strip())
        if argument and command.argument == "FILE":
            argument = _unquote_path(argument)
        command.action(*filter(None, [argument]))

    def _answer(self, start_stream: StartStream) -> None:
        # A chat's sliding window needs `max_tokens`, to keep that much room for the answer.
        self._printer.max_tokens = limit = self._options.get("max_tokens")
        ending = self._printer.print(partial(start_stream, max_tokens=limit))
        if ending.finish_reason == "abort" and not ending.interrupted:
            terminal.print_warning("The worker's owner cancelled the answer.")
        if self._dropped:
            terminal.print_note(_describe_dropped(self._dropped))
            self._dropped.clear()
        terminal.print_note("")

    def _retry(self) -> None:
        self._answer(lambda **callbacks: self._conversation.regenerate(stream=True, **callbacks))

    def _clear(self) -> None:
        self._conversation, self._pending_images = self._new_conversation(), []
        terminal.print_note("Started a new chat.")

    def _set_system(self, system: str) -> None:
        self._system = system
        self._clear()

    def _attach(self, path: str) -> None:
        self._pending_images.append(image := find_image(path))
        terminal.print_note(f"{image.name} will be sent with the next message.")

    def _save(self, path: str) -> None:
        self._conversation.save(path)
        terminal.print_note(f"Saved {paths.absolute(path)}")

    def _load(self, path: str) -> None:
        messages = self._conversation.load(path).messages
        terminal.print_note(f"Loaded {terminal.format_count(len(messages), 'message')}.")

    def _set_option(self, argument: str) -> None:
        """Ollama's users write `/set parameter NAME VALUE`."""
        if not (found := re.fullmatch(r"(?s)(?:parameter\s+)?([\w-]+)[\s=]+(.+)", argument)):
            raise stoker.ConfigError("Usage: /set NAME VALUE. The value null unsets an option.")
        if found[1] == "system":
            self._system = self._conversation.system = found[2]
            return terminal.print_note("Set the system prompt.")
        name, value = parse_assignment(f"{found[1]}={found[2]}")
        options = {k: v for k, v in (self._options | {name: value}).items() if v is not None}
        clients.load_model(self._client, self._model, options)
        self._options = options
        terminal.print_note(f"Unset {name}." if value is None else f"Set {name} to {value}.")

    def _show(self) -> None:
        rows = describe_model(self._client.models.retrieve(self._model))
        # These two rows describe the loaded copy, whose defaults the chat's options replace.
        rows = [row for row in rows if row[0] not in ("context", "sampling")]
        info = self._client.reload(self._model, **self._options)
        chosen = " ".join(f"{name}={value!s:.60}" for name, value in self._options.items())
        rows += [
            ("context", info.context_size),
            ("sampling", terminal.format_sampling(info.sampling)),
            ("options", chosen),
            ("system", self._conversation.system),
        ]
        terminal.print_note(terminal.format_table(row for row in rows if row[1]) + "\n")

    def _toggle_stats(self) -> None:
        self._printer.show_stats = not self._printer.show_stats
        terminal.print_note(f"Statistics are {'on' if self._printer.show_stats else 'off'}.")

    def _help(self) -> None:
        rows = [(f"{name} {each.argument}", each.help) for name, each in self._commands.items()]
        terminal.print_note(f"{terminal.format_table(rows)}\n\n{_KEYS_HELP}\n")

    def _exit(self) -> None:
        raise EOFError


def _line_editor(commands: list[str]) -> PromptSession[str]:
    """Ctrl-C raises KeyboardInterrupt, and Ctrl-D EOFError. History is never written to disk."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def send_unless_fenced(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_FENCE) and buffer.text.count(_FENCE) == 1:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        placeholder=[("fg:ansibrightblack", "Send a message (/? for help)")],
        key_bindings=bindings,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )


def _unquote_path(path: str) -> str:
    """Remove the quotes or escapes that a terminal adds when a file is dragged onto it."""
    with suppress(ValueError):
        [word] = shlex.split(path, posix=os.name != "nt")
        return word.strip('"')
    return path


def _describe_dropped(messages: list[dict[str, Any]]) -> str:
    last = next(each["content"] for each in reversed(messages) if each["role"] == "user")
    text = last if isinstance(last, str) else " ".join(part.get("text", "") for part in last)
    ellipsis = "..." if len(text) > _EXCERPT_CHARACTERS else ""
    start = " ".join(text[:_EXCERPT_CHARACTERS].split()) + ellipsis
    count = terminal.format_count(len(messages), "older message")
    return f'To fit the context, the model no longer sees {count}, up to "{start}" and its answer.'
