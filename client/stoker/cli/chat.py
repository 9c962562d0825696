"""The interactive chat of `stoker run`, and its slash commands."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import stoker
from stoker.cli import exits, terminal
from stoker.cli.answer import Ask, Presenter
from stoker.config import paths

_KEYS = '''\
Ctrl-C stops an answer, and Ctrl-D leaves. For several lines, paste them,
put them between """ and """, or press Alt-Enter for each new one.'''
_QUOTED = 30
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}


def image_at(path: str | Path) -> Path:
    """A slip in its name should not cost a model's load, or a typed message."""
    if not (found := paths.absolute(path)).is_file():
        raise stoker.ConfigError(f"There is no image {found}")
    return found


def content_of(text: str, images: list[Path]) -> str | list[Path | str]:
    return [*images, text] if images else text


class _Command(NamedTuple):
    action: Callable[..., object]
    help: str
    argument: str = ""


class Chat:
    def __init__(
        self,
        client: stoker.Client,
        presenter: Presenter,
        system: str | None,
        images: list[Path],
        defaults: dict[str, Any],
    ) -> None:
        self._presenter, self._system, self._images = presenter, system, images
        self._client, self._defaults = client, defaults
        self._dropped: list[dict[str, Any]] = []
        self._conversation = self._begin()
        self._commands = {
            "/clear": _Command(self._clear, "Forget the chat so far"),
            "/retry": _Command(self._retry, "Answer the last message again"),
            "/system": _Command(self._instruct, "Begin again with this system prompt", "TEXT"),
            "/image": _Command(self._attach, "Send an image with the next message", "FILE"),
            "/save": _Command(self._save, "Write the chat to a file", "FILE"),
            "/load": _Command(self._load, "Carry on a saved chat", "FILE"),
            "/stats": _Command(self._toggle_stats, "Show or hide token counts and speeds"),
            "/help": _Command(self._help, "Show this"),
            "/bye": _Command(self._leave, "Leave"),
        }

    def run(self) -> None:
        from stoker.cli.editor import Editor

        editor = Editor(list(self._commands))
        while True:
            try:
                self._take(editor.read())
            except EOFError:
                return
            except KeyboardInterrupt:
                terminal.note("Use Ctrl-D or /bye to leave.")
            except (stoker.StokerError, OSError) as error:
                terminal.complain(exits.one_line(error))

    def _begin(self) -> stoker.Conversation:
        return self._client.conversation(
            self._system, overflow="slide", on_dropped=self._dropped.extend, **self._defaults
        )

    def _take(self, line: str) -> None:
        if slash := re.fullmatch(r"(/[\w?]*)(?:\s+(.*))?", line.strip(), re.DOTALL):
            self._obey(slash[1], slash[2])
        elif line.strip():
            quoted = re.fullmatch(r'(?s)"""\n?(.*?)\s*"""\s*', line)
            text = quoted[1] if quoted and line.count('"""') == 2 else line
            content, self._images = content_of(text, self._images), []
            self._answer(partial(self._conversation.stream, content))

    def _obey(self, name: str, argument: str | None) -> None:
        if (command := self._commands.get(_ALIASES.get(name, name))) is None:
            raise stoker.ConfigError(f"There is no command {name}. /help lists them.")
        if bool(argument) != bool(command.argument):
            raise stoker.ConfigError(f"Use it so: {name} {command.argument}".strip())
        if argument and command.argument == "FILE":
            argument = _unquoted(argument)
        command.action(*filter(None, [argument]))

    def _answer(self, ask: Ask) -> None:
        ending = self._presenter.present(ask)
        if ending.reason == "abort" and not ending.interrupted:
            terminal.warn("The worker's owner cancelled the answer.")
        if self._dropped:
            terminal.note(_describe_dropped(self._dropped))
            self._dropped.clear()
        terminal.note("")

    def _retry(self) -> None:
        self._answer(lambda **hooks: self._conversation.regenerate(stream=True, **hooks))

    def _clear(self) -> None:
        self._conversation, self._images = self._begin(), []
        terminal.note("The chat begins again.")

    def _instruct(self, system: str) -> None:
        self._system = system
        self._clear()

    def _attach(self, path: str) -> None:
        self._images.append(image_at(path))
        terminal.note(f"{self._images[-1].name} will go with the next message.")

    def _save(self, path: str) -> None:
        self._conversation.save(path)
        terminal.note(f"Saved {paths.absolute(path)}")

    def _load(self, path: str) -> None:
        messages = self._conversation.load(path).messages
        terminal.note(f"Loaded {terminal.counted(len(messages), 'message')}.")

    def _toggle_stats(self) -> None:
        self._presenter.stats = not self._presenter.stats
        terminal.note(f"Statistics are {'on' if self._presenter.stats else 'off'}.")

    def _help(self) -> None:
        rows = [(f"{name} {each.argument}", each.help) for name, each in self._commands.items()]
        terminal.note(f"{terminal.columns(rows)}\n\n{_KEYS}\n")

    def _leave(self) -> None:
        raise EOFError


def _unquoted(path: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        [word] = shlex.split(path, posix=os.name != "nt")
        return word.strip('"')
    return path


def _describe_dropped(messages: list[dict[str, Any]]) -> str:
    last = next(each["content"] for each in reversed(messages) if each["role"] == "user")
    text = last if isinstance(last, str) else " ".join(part.get("text", "") for part in last)
    start = " ".join(text[:_QUOTED].split()) + ("..." if len(text) > _QUOTED else "")
    count = terminal.counted(len(messages), "older message")
    return f'To fit the context, the model no longer sees {count}, up to "{start}" and its answer.'
