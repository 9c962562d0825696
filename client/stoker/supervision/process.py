"""One worker process, and the pipes that tie it to its supervisor."""

import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from stoker_protocol.settings import READY, SETTINGS_VARIABLE, WorkerSettings

_KEPT_LINES = 20
_SECONDS_TO_OBEY = 1.0


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that run it. With -P, no file of the app's shadows a module."""
    return [sys.executable, "-P", "-m", module], dict(os.environ)


def worker_command(settings: WorkerSettings) -> tuple[list[str], dict[str, str]]:
    arguments, environment = module_command("stoker_engine")
    # With huge pages, glibc clears a new context's memory three times as fast.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return arguments, environment | {SETTINGS_VARIABLE: msgspec.json.encode(settings).decode()}


class WorkerProcess:
    def __init__(
        self, settings: WorkerSettings, write_log: Callable[[str], object], news: threading.Event
    ) -> None:
        """`news` is set when it becomes ready, and when it ends."""
        arguments, environment = worker_command(settings)
        self._process = subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C in a terminal is for the app, which may only want to stop one answer.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.pid = self._process.pid
        self.signs_of_life = 0
        self.ready = False
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._hung_up = False
        self._readers = [
            threading.Thread(target=self._listen, args=[news], name="stoker-pulse", daemon=True),
            threading.Thread(
                target=self._copy_log, args=[write_log], name="stoker-log", daemon=True
            ),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def running(self) -> bool:
        return not self._hung_up and self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def drain(self) -> None:
        """Windows has no signal that asks, so there the worker is told to stop at once."""
        if os.name == "nt":
            return self.tell(b"")
        self._process.terminate()

    def tell(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def finish(self) -> int:
        """Ask it to stop, then terminate it, then kill it. Returns its exit code."""
        process = self._process
        assert process.stdin
        with suppress(OSError), process.stdin:
            process.stdin.write(b"\n")
        for insist in (process.terminate, process.kill):
            try:
                process.wait(_SECONDS_TO_OBEY)
            except subprocess.TimeoutExpired:
                insist()
        process.wait()
        for reader in self._readers:
            reader.join(_SECONDS_TO_OBEY)
        return process.returncode

    def _listen(self, news: threading.Event) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self.signs_of_life += 1
                if line == READY:
                    self.ready = True
                    news.set()
        self._hung_up = True
        news.set()

    def _copy_log(self, write_log: Callable[[str], object]) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self.last_lines.append(text := line.decode(errors="replace").rstrip())
                write_log(text)
