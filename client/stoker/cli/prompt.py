"""Builds the user's message for `stoker run`, from standard input, the prompt and any images."""

import os
import select
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Self

from stoker.cli import terminal
from stoker.config import paths
from stoker.config.normalize import decode_text
from stoker_protocol.errors import ConfigError

_WAITING_NOTICE = "Reading standard input to its end. If you pipe nothing in, add </dev/null."
_FIRST_BYTE_SECONDS = 3


def find_image(path: str | Path) -> Path:
    """Check the path early, so that a typo does not waste a model load or a typed message."""
    if not (image := paths.absolute(path)).is_file():
        raise ConfigError(f"There is no image {image}")
    return image


def message_content(text: str, images: list[Path]) -> str | list[Path | str]:
    return [*images, text] if images else text


class PromptInput:
    """The text to answer: whatever is piped in, followed by the prompt argument.

    A parent process may leave standard input open and never write to it. So if there is a prompt
    argument, a pipe that stays silent is skipped with a warning.
    """

    def __init__(self, prompt: str, stdin: "_StdinReader | None", *, wait: bool) -> None:
        self._prompt, self._unread_stdin = prompt, stdin
        self._text = prompt
        if stdin and (wait or not prompt or stdin.starts_within(_FIRST_BYTE_SECONDS)):
            self._prepend(stdin)
        if not self._text:
            raise ConfigError("There is nothing to answer. Give a prompt, or pipe one in.")

    @classmethod
    def read(cls, prompt: str, stdin_flag: bool | None) -> Self | None:
        """Return None if the user wants a chat. `stdin_flag` is `--stdin` or `--no-stdin`."""
        if sys.stdin.isatty() and not stdin_flag:
            return cls(prompt, None, wait=False) if prompt else None
        return cls(prompt, None if stdin_flag is False else _StdinReader(), wait=bool(stdin_flag))

    def final_text(self) -> str:
        """Call this after the model has loaded, which gives a slow producer that time too."""
        if self._unread_stdin and self._unread_stdin.starts_within(0):
            self._prepend(self._unread_stdin)
        if self._unread_stdin:
            terminal.print_warning(
                "Standard input is open but silent, so only the prompt is answered."
                " Add --stdin to wait for it, or --no-stdin to leave it unread."
            )
        return self._text

    def fail_if_input_came_late(self) -> None:
        if self._unread_stdin and self._unread_stdin.has_data:
            raise ConfigError(
                "Standard input came too late, and the answer left it out."
                " Add --stdin to wait for it."
            )

    def _prepend(self, stdin: "_StdinReader") -> None:
        self._text = "\n\n".join(filter(None, [stdin.read_text(), self._prompt]))
        self._unread_stdin = None


class _StdinReader:
    """Reads standard input on a thread, because Windows cannot wait on a pipe with a timeout."""

    def __init__(self) -> None:
        self._started = threading.Event()
        self._chunks: list[bytes] = []
        self._contents: Future[bytes] = Future()
        threading.Thread(target=self._read_all, name="stoker-stdin", daemon=True).start()

    @property
    def has_data(self) -> bool:
        return bool(self._chunks)

    def starts_within(self, seconds: float) -> bool:
        """Wait for the first byte or the end of input, and return whether either came in time."""
        return self._started.wait(seconds)

    def read_text(self) -> str:
        """Wait for the end of input, however long that takes, and return all of it."""
        with terminal.DelayedNotice(_WAITING_NOTICE):
            # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
            while not wait([self._contents], 1).done:
                pass
        try:
            return decode_text(self._contents.result()).rstrip()
        except UnicodeDecodeError as cause:
            problem = f"Standard input is not UTF-8 text: see byte {cause.start}"
            raise ConfigError(f"{problem}. For an image, use --image.") from None

    def _read_all(self) -> None:
        try:
            while chunk := _read_chunk():
                self._chunks.append(chunk)
                self._started.set()
            self._contents.set_result(b"".join(self._chunks))
        except OSError as cause:
            self._contents.set_exception(cause)
        self._started.set()


def _read_chunk() -> bytes:
    """Use `os.read`: a thread blocked in `sys.stdin` holds its lock, and Python aborts at exit."""
    while True:
        try:
            return os.read(sys.stdin.fileno(), 2**16)
        except BlockingIOError:  # The parent process made the pipe non-blocking.
            select.select([sys.stdin], [], [])
