"""A command's output: text, tables, error lines and exit codes.

Commands write only through this module, which escapes control characters so that text from a model
or a file cannot send escape sequences to the terminal.
"""

import io
import json
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import TextIO

import msgspec

from stoker.core.logs import fill_standard_streams
from stoker_protocol.errors import StokerError, WorkerUnavailableError
from stoker_protocol.options import SamplerOptions

_NOTICE_DELAY_SECONDS = 4
# These are JSON's escapes, so that an answer in JSON keeps its meaning.
_CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROL_ESCAPES |= str.maketrans({"\n": "\n", "\t": "\t", "\r": ""})


class ExitCode(IntEnum):
    """The exit codes of a failed command, which docs/cli.md lists for scripts."""

    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    NO_WORKER = 4
    DENIED = 5
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def configure_streams() -> None:
    """Open any closed standard stream, and write UTF-8 to a pipe whatever the locale is."""
    fill_standard_streams()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The command was started with this stream closed.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def is_debugging() -> bool:
    return bool(os.environ.get("STOKER_DEBUG"))


def supports_ansi(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def escape_controls(text: str) -> str:
    return text.translate(_CONTROL_ESCAPES)


def write(text: str, stream: TextIO | None = None, *, dim: bool = False) -> None:
    """Write and flush the text. If the pipe's reader has gone, exit quietly, as Unix tools do."""
    stream, text = stream or sys.stdout, escape_controls(text)
    if dim and supports_ansi(stream) and not os.environ.get("NO_COLOR"):
        text = f"\x1b[2m{text}\x1b[0m"
    try:
        stream.write(text)
        stream.flush()
    except OSError as cause:
        silence(stream)
        if isinstance(cause, BrokenPipeError):
            sys.exit(ExitCode.CLOSED_PIPE)
        raise


def silence(stream: TextIO | None) -> None:
    """Redirect a broken stream to the null device, because Python flushes it again at exit."""
    if stream:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_line(text: str) -> None:
    write(f"{text}\n")


def print_json(value: object) -> None:
    print_line(json.dumps(msgspec.to_builtins(value)))


def print_note(text: str) -> None:
    write(f"{text}\n", sys.stderr, dim=True)


def print_warning(text: str) -> None:
    write(f"warning: {text}\n", sys.stderr)


def print_error(error: Exception) -> None:
    write(f"error: {format_error(error)}\n", sys.stderr)


class DelayedNotice:
    """A note that explains a long wait. It is printed after a few seconds, unless cancelled."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._timer: threading.Timer | None = None

    def start(self) -> None:
        self.cancel()
        self._timer = timer = threading.Timer(_NOTICE_DELAY_SECONDS, print_note, [self._text])
        timer.daemon = True
        timer.start()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.cancel()


def format_error(error: Exception) -> str:
    """Describe any exception on one line."""
    if isinstance(error, WorkerUnavailableError) and (log := error.details.get("log")):
        text = f"{error.message.splitlines()[0]} It said: {log[-1]}. Try `stoker doctor`."
    elif isinstance(error, StokerError | OSError):
        text = str(error)
    elif format_usage_error := getattr(error, "format_message", None):
        text = format_usage_error()
    else:
        text = f"Internal error: {error!r}. Set STOKER_DEBUG=1 for the traceback."
    return " ".join(text.splitlines())


def format_table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[" ".join(escape_controls(str(cell)).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_sampling(sampling: SamplerOptions | None) -> str:
    """List the temperature, and each other option that has an effect."""
    values = msgspec.to_builtins(sampling) or {}
    return ", ".join(
        f"{name} {value:g}"
        for name, value in values.items()
        if name == "temperature" or value != (1 if name in ("top_p", "repetition_penalty") else 0)
    )


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def format_duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return format_count(int(seconds // length), unit)
    return format_count(max(int(seconds), 0), "second")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
