"""A service's output for its operator: formatted log lines and systemd notifications."""

import json
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec

LogFormat = Literal["text", "json"]

_FIELDS = ("request_id", "client", "path", "outcome", "seconds", "address")
_TRACEBACK_PREFIX = "  | "


class LogFormatter(logging.Formatter):
    """Formats records as text or JSON, escaping control characters to prevent log injection."""

    def __init__(self, kind: LogFormat) -> None:
        super().__init__()
        self._json = kind == "json"

    def format(self, record: logging.LogRecord) -> str:
        traces = [self.formatException(record.exc_info)] if record.exc_info else []
        traces += [record.stack_info] if record.stack_info else []
        trace = "\n".join(traces)
        return self._as_json(record, trace) if self._json else self._as_text(record, trace)

    def _as_text(self, record: logging.LogRecord, trace: str) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"]
        lines += [_TRACEBACK_PREFIX + line for line in trace.split("\n")] if trace else []
        return "\n".join(_escaped(line, ascii) for line in lines)

    def _as_json(self, record: logging.LogRecord, trace: str) -> str:
        fields = {
            "time": msgspec.to_builtins(datetime.fromtimestamp(record.created, UTC)),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        } | {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if trace:
            fields["exception"] = trace
        line = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=str)
        # JSON itself leaves some line separators and terminal controls unescaped.
        return _escaped(line.encode(errors="replace").decode(), json.dumps)

    def line(self, level: int, message: str) -> str:
        return self.format(logging.LogRecord("stoker", level, "", 0, message, None, None))

    def announcement(self, level: int, message: str) -> str:
        """Format a message for a person at a terminal. As text, it has no time or level."""
        return self.line(level, message) if self._json else _escaped(message, ascii)


def log_to_stderr(kind: LogFormat) -> LogFormatter:
    """Send every logger's records, and Python's warnings, through one formatter."""
    handler, formatter = logging.StreamHandler(), LogFormatter(kind)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    return formatter


def _escaped(text: str, quote: Callable[[str], str]) -> str:
    """Escape unprintable characters. Backslashes are kept, so escaping twice changes nothing."""
    if text.isprintable():
        return text
    return text.translate({ord(c): quote(c)[1:-1] for c in set(text) if not c.isprintable()})


class SystemdNotifier:
    """Sends sd_notify messages, if a service manager has set NOTIFY_SOCKET."""

    def __init__(self, *, enabled: bool = True) -> None:
        path = os.environ.get("NOTIFY_SOCKET", "") if enabled else ""
        self._path = "\0" + path[1:] if path.startswith("@") else path
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        self._interval = min(int(microseconds) / 4e6, 1) if microseconds.isdecimal() else 1
        self._ready = self._stopping = False
        self._healthy_at = 0.0

    def ready(self) -> None:
        if not self._ready and not self._stopping:
            self._ready = True
            self._send(b"READY=1")

    def healthy(self) -> None:
        if (now := time.monotonic()) - self._healthy_at >= self._interval:
            self._healthy_at = now
            self._send(b"WATCHDOG=1")

    def stopping(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._send(b"STOPPING=1")

    def _send(self, state: bytes) -> None:
        if self._path and (family := getattr(socket, "AF_UNIX", None)):
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as manager:
                manager.settimeout(0.1)
                manager.sendto(state, self._path)
