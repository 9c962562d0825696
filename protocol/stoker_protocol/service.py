"""What a service tells whoever runs it: log lines, and systemd's notifications."""

import logging
import os
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec

LogFormat = Literal["text", "json"]

_FIELDS = ("request_id", "client", "path", "outcome", "seconds")


class LogFormatter(logging.Formatter):
    def __init__(self, kind: LogFormat) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._json = kind == "json"

    def format(self, record: logging.LogRecord) -> str:
        if not self._json:
            return super().format(record)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().encode(errors="replace").decode(),
        } | {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if record.exc_info:
            line["exception"] = (
                self.formatException(record.exc_info).encode(errors="replace").decode()
            )
        return msgspec.json.encode(line).decode()

    def line(self, level: int, message: str) -> str:
        return self.format(logging.LogRecord("stoker", level, "", 0, message, None, None))

    def announcement(self, level: int, message: str) -> str:
        """In text, what is meant for a person at a terminal has no time or level."""
        return self.line(level, message) if self._json else message


class Notifier:
    """Speaks sd_notify, if a service manager listens."""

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
