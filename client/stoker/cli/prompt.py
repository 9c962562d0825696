"""What `stoker run` is asked: any text that is piped in, and then the prompt."""

import os
import select
import sys
import threading
from concurrent.futures import Future, wait
from typing import Self

from stoker.cli import terminal
from stoker.config import normalize
from stoker_protocol.errors import ConfigError

_REMINDER = "Reading standard input to its end. If you pipe nothing in, add </dev/null."
_SECONDS_FOR_INPUT = 3


class Question:
    """With a prompt, it gives up on a silent pipe, which a parent process may have left open."""

    def __init__(self, prompt: str, piped: "_PipedInput | None", *, wait: bool) -> None:
        self._prompt, self._unread = prompt, piped
        self._text = prompt
        if piped and (wait or not prompt or piped.begins_within(_SECONDS_FOR_INPUT)):
            self._take(piped)
        if not self._text:
            raise ConfigError("There is nothing to answer. Give a prompt, or pipe one in.")

    @classmethod
    def read(cls, prompt: str, stdin: bool | None) -> Self | None:
        """`stdin` is the flag, if it was given. None means that the user wants a chat."""
        if sys.stdin.isatty() and not stdin:
            return cls(prompt, None, wait=False) if prompt else None
        return cls(prompt, None if stdin is False else _PipedInput(), wait=bool(stdin))

    def final_text(self) -> str:
        """Call this as late as possible, so that a slow producer also has the model's load time."""
        if self._unread and self._unread.begins_within(0):
            self._take(self._unread)
        if self._unread:
            terminal.warn(
                "Standard input is open but silent, so only the prompt is answered."
                " Add --stdin to wait for it, or --no-stdin to leave it unread."
            )
        return self._text

    def refuse_late_input(self) -> None:
        if self._unread and self._unread.has_data:
            raise ConfigError(
                "Standard input came too late, and the answer left it out."
                " Add --stdin to wait for it."
            )

    def _take(self, piped: "_PipedInput") -> None:
        self._text = "\n\n".join(filter(None, [piped.text(), self._prompt]))
        self._unread = None


class _PipedInput:
    """Reads standard input on a thread, so that a wait for it can end on any system."""

    def __init__(self) -> None:
        self._begun = threading.Event()
        self._chunks: list[bytes] = []
        self._whole: Future[bytes] = Future()
        threading.Thread(target=self._read, name="stoker-stdin", daemon=True).start()

    @property
    def has_data(self) -> bool:
        return bool(self._chunks)

    def begins_within(self, seconds: float) -> bool:
        """Whether its first byte, or its end, comes in time."""
        return self._begun.wait(seconds)

    def text(self) -> str:
        """All of it, however long that takes."""
        with terminal.Reminder(_REMINDER):
            while not wait([self._whole], 1).done:  # On Windows, Ctrl-C cannot end an endless wait.
                pass
        try:
            return normalize.decode_text(self._whole.result()).rstrip()
        except UnicodeDecodeError as cause:
            problem = f"Standard input is not UTF-8 text: see byte {cause.start}"
            raise ConfigError(f"{problem}. For an image, use --image.") from None

    def _read(self) -> None:
        try:
            while chunk := _next_chunk():
                self._chunks.append(chunk)
                self._begun.set()
            self._whole.set_result(b"".join(self._chunks))
        except OSError as cause:
            self._whole.set_exception(cause)
        self._begun.set()


def _next_chunk() -> bytes:
    """A read through `sys.stdin` would hold its lock, and abort the interpreter's exit."""
    while True:
        try:
            return os.read(sys.stdin.fileno(), 2**16)
        except BlockingIOError:  # The parent process made the pipe non-blocking.
            select.select([sys.stdin], [], [])
