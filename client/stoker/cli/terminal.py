"""All that the commands write goes through here, so that no text can drive the terminal."""

import io
import json
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Annotated, TextIO

import msgspec
from typer import Option

from stoker.cli import exits
from stoker.core.logs import fill_standard_streams

Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]

_SECONDS_TO_REMIND = 4
# These are JSON's escapes, so that an answer in JSON keeps its meaning.
_HARMLESS = {code: f"\\u{code:04x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_HARMLESS |= str.maketrans({"\n": "\n", "\t": "\t", "\r": ""})


def prepare() -> None:
    """A pipe gets UTF-8 whatever the locale, and a terminal as much as it can show."""
    fill_standard_streams()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The command was started with it closed.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def is_screen(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def write(text: str, stream: TextIO | None = None, *, dim: bool = False) -> None:
    stream, text = stream or sys.stdout, harmless(text)
    if dim and is_screen(stream) and not os.environ.get("NO_COLOR"):
        text = f"\x1b[2m{text}\x1b[0m"
    try:
        stream.write(text)
        stream.flush()
    except OSError as cause:
        discard(stream)
        if isinstance(cause, BrokenPipeError):
            sys.exit(exits.CLOSED_PIPE)
        raise


def discard(stream: TextIO | None) -> None:
    """Send the rest of a broken stream nowhere, as Python flushes it again at exit."""
    if stream:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str) -> None:
    write(f"{text}\n")


def say_json(value: object) -> None:
    say(json.dumps(msgspec.to_builtins(value)))


def note(text: str) -> None:
    write(f"{text}\n", sys.stderr, dim=True)


def warn(text: str) -> None:
    write(f"warning: {text}\n", sys.stderr)


def complain(text: str) -> None:
    write(f"error: {text}\n", sys.stderr)


class Reminder:
    """Says why a wait is long, unless it is cancelled first."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._timer: threading.Timer | None = None

    def start(self) -> None:
        self.cancel()
        self._timer = timer = threading.Timer(_SECONDS_TO_REMIND, note, [self._text])
        timer.daemon = True
        timer.start()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.cancel()


def columns(rows: Iterable[Sequence[object]]) -> str:
    cells = [[" ".join(harmless(str(cell)).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return counted(int(seconds // length), unit)
    return counted(max(int(seconds), 0), "second")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
