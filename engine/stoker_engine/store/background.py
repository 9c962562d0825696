"""Downloads, imports and previews models in a child process of a low priority.

In the worker's own process, that work would hold the GIL and a core, and so stall every decode
step. The child runs the ordinary `Store`, which is safe to share between processes and to kill.
"""

import logging
import math
import os
import pickle
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from typing import IO, Any, TypeVar

from stoker_engine.runtime.children import lower_priority, module_command
from stoker_engine.runtime.host import background_children
from stoker_engine.runtime.jobs import REPORT_INTERVAL, ProgressCallback
from stoker_engine.runtime.logs import log
from stoker_engine.store.preview import Preview
from stoker_engine.store.store import Store
from stoker_protocol.errors import AbortedError, DownloadError, InternalError, StokerError
from stoker_protocol.results import Stage

T = TypeVar("T")

# Less work than this ends within a second. At a low priority on a busy machine, it would take many.
_MIN_BACKGROUND_BYTES = 2**24


class BackgroundStore(Store):
    """The worker's store, which leaves whatever is not stored yet to a child process."""

    def _obtain(self, name: str, report: ProgressCallback, integrity: str | None) -> None:
        store = Store(self.home, offline=self.offline)
        _run_in_child(partial(store.fetch, name, integrity=integrity), report)

    def _write_preview(self, name: str, folder: Path, report: ProgressCallback) -> Preview:
        store = Store(self.home, offline=self.offline)
        return _run_in_child(partial(store._write_preview, name, folder), report)


def _run_in_child(work: Callable[[ProgressCallback], T], report: ProgressCallback) -> T:
    """If `report` raises, the work is cancelled, and has cleaned up by the time this returns."""
    command, pipe = module_command(__name__), subprocess.PIPE
    with (
        suppress(BrokenPipeError, EOFError, pickle.UnpicklingError),  # The child has died.
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as child,
    ):
        assert child.stdin
        assert child.stdout
        background_children.add(child)
        try:
            _send(child.stdin, (work, log.getEffectiveLevel()))
            result: T = _follow(child.stdout, report)
            return result
        except AbortedError:
            with suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), b"!")
            child.stdout.read()
            raise
        finally:
            background_children.discard(child)
    raise DownloadError(f"The process that downloads and imports ended with {child.returncode}")


def _follow(messages: IO[bytes], report: ProgressCallback) -> Any:
    while True:
        match pickle.load(messages):
            case "progress", arguments:
                report(*arguments)
            case "log", record:
                logging.getLogger(record.name).handle(record)
            case "error", error:
                raise error
            case "result", result:
                return result


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


class _Parent:
    """The child's view of the worker. A byte from it cancels the work, and its exit ends it."""

    def __init__(self) -> None:
        self._pipe = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(2, 1)  # Whatever a library prints must not get between the messages.
        self._lock, self._cancelled = threading.Lock(), False
        self._stage: Stage | None = None
        self._reported_at = -math.inf
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, content: object) -> None:
        with self._lock, suppress(BrokenPipeError):
            _send(self._pipe, (kind, content))

    def put_nowait(self, record: logging.LogRecord) -> None:
        """This is all that `QueueHandler` needs of a queue."""
        self.send("log", record)

    def report(self, stage: Stage, completed: int, total: int) -> None:
        if self._cancelled:
            raise AbortedError("No one waits for this any more")
        is_due = time.monotonic() - self._reported_at > REPORT_INTERVAL / 2
        if is_due or stage != self._stage or 0 < completed == total:
            if total >= _MIN_BACKGROUND_BYTES:
                lower_priority()
            self._stage, self._reported_at = stage, time.monotonic()
            self.send("progress", (stage, completed, total))

    def _listen(self) -> None:
        while os.read(0, 1):
            self._cancelled = True
        os._exit(1)


def _main() -> None:
    with open(0, "rb", closefd=False) as request:
        work, level = pickle.load(request)
    parent = _Parent()
    log.setLevel(level)
    logging.getLogger().addHandler(QueueHandler(parent))  # type: ignore[arg-type]
    try:
        parent.send("result", work(parent.report))
    except StokerError as error:
        parent.send("error", error)
    except Exception as cause:
        log.exception("A download or an import failed")
        parent.send("error", InternalError(f"The store failed: {type(cause).__name__}"))
    os._exit(0)  # A cancelled request to the hub may still be waiting on another thread.


if __name__ == "__main__":
    _main()
