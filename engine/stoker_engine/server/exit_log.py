"""Tells a worker whether the workers before it crashed, or were stopped from outside.

The log is a small file beside the endpoint. Each worker adds a line when it starts, and whatever
notices a crash writes after that line: Python's fault handler, the watchdog or the supervisor. A
worker with nothing after its line was ended by a signal, which is no request's fault.
"""

import faulthandler
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker_engine.runtime.host import out_of_memory_kills
from stoker_engine.runtime.logs import log

_REMEMBERED_WORKERS = 64


class _Start(msgspec.Struct):
    """The first line of the log."""

    worker_id: str
    out_of_memory_kills: int
    stopped: list[str]
    """The latest earlier workers that were stopped from outside."""
    version: int = 1


class ExitLog:
    """Reads how the last worker ended, and starts the log for this one."""

    def __init__(self, path: Path, worker_id: str) -> None:
        """Call this only after binding the endpoint, which shows that the last worker has gone."""
        start = _Start(worker_id, out_of_memory_kills(), stopped=[])
        self.follows_a_crash = False
        with suppress(OSError, msgspec.DecodeError):
            line, _, crash_report = path.read_bytes().partition(b"\n")
            last = msgspec.json.decode(line, type=_Start)
            # The kernel ends a process that has used up the memory with a plain SIGKILL.
            out_of_memory = start.out_of_memory_kills > last.out_of_memory_kills
            self.follows_a_crash = bool(crash_report) or out_of_memory
            stopped = last.stopped + ([] if self.follows_a_crash else [last.worker_id])
            start.stopped = stopped[-_REMEMBERED_WORKERS:]
            if crash_report:
                log.info("The last worker crashed: %s", crash_report.decode(errors="replace"))
        self.stopped_workers = frozenset(start.stopped)
        self._first_line = msgspec.json.encode(start) + b"\n"
        self._hung = False
        self._descriptor: int | None = None
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(path, flags, 0o600)
            os.write(self._descriptor, self._first_line)
            faulthandler.enable(self._descriptor, all_threads=False)
        except OSError as cause:
            log.warning("Clients will count every restart of this worker as a crash: %s", cause)

    def note_crash(self, reason: str) -> None:
        self._set_report(reason.encode())

    def note_hung(self, hung: bool) -> None:
        """A service manager that kills a hung worker must not clear the request that hung it."""
        if hung != self._hung:
            self._hung = hung
            self._set_report(b"It had hung" if hung else b"")

    def _set_report(self, report: bytes) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.ftruncate(self._descriptor, len(self._first_line))
                os.write(self._descriptor, report)
