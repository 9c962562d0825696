"""Starts one worker process, and talks to it over its standard streams."""

import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

import msgspec

from stoker.core.logs import fill_standard_streams
from stoker_protocol.errors import WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.settings import MODELS, READY, WorkerSettings

_LOG_TAIL_LINES = 20
_STOP_TIMEOUT_SECONDS = 1.0
_BUNDLE_FLAG = "stoker_module_flag"  # The attribute that the PyInstaller hook adds to `sys`.

Command = tuple[list[str], dict[str, str]]
"""A process's arguments and environment."""


def check_can_spawn() -> None:
    if not find_spec("llama_cpp"):
        raise WorkerUnavailableError(
            "llama-cpp-python is not installed, so Stoker can only connect to a running worker here"
        )
    # Without the hook, `sys.executable` would run the app again, and so on without end.
    if getattr(sys, "frozen", False) and not hasattr(sys, _BUNDLE_FLAG):
        raise WorkerUnavailableError(
            "This app was frozen without Stoker's PyInstaller hook, so it has no worker to start"
        )


def module_command(module: str, *, outlives_parent: bool = False) -> Command:
    """Return the command that runs a module as `__main__`. `stoker.bundling` must list it too."""
    check_can_spawn()
    fill_standard_streams()  # The child may inherit them.
    if flag := getattr(sys, _BUNDLE_FLAG, None):
        return [sys.executable, flag, module], _bundle_environment(outlives_parent)
    # -P keeps the working directory off `sys.path`, so the app's files cannot shadow a module.
    return [sys.executable, "-P", "-m", module], dict(os.environ)


def _bundle_environment(outlives_parent: bool) -> dict[str, str]:
    """Return the environment for a child process of a PyInstaller bundle.

    The child of a one-file bundle normally reuses the files that the app unpacked. Those are
    deleted when the app exits, so a child that outlives the app must unpack its own.
    """
    environment = os.environ | {"PYINSTALLER_SUPPRESS_SPLASH_SCREEN": "1"}
    if outlives_parent:
        environment["PYINSTALLER_RESET_ENVIRONMENT"] = "1"
        # Once the app's folder is deleted, any user could recreate it with libraries of their own.
        environment.pop("LD_LIBRARY_PATH", None)
        if original := environment.pop("LD_LIBRARY_PATH_ORIG", None):
            environment["LD_LIBRARY_PATH"] = original
    return environment


def worker_command(settings: WorkerSettings) -> Command:
    arguments, environment = module_command("stoker_engine")
    # With huge pages, glibc clears a new context's memory three times as fast.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return arguments, environment | settings.to_variables()


class WorkerProcess:
    """A worker subprocess, with threads that read its heartbeats and its log."""

    def __init__(
        self, settings: WorkerSettings, write_log: Callable[[str], object], changed: threading.Event
    ) -> None:
        """`changed` is set when the worker becomes ready, reports new models, or exits."""
        arguments, environment = worker_command(settings)
        self._process = subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Keep the terminal's Ctrl-C from the worker: the app may use it to stop one answer.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.pid = self._process.pid
        self.heartbeats = 0
        self.ready = False
        self.models = settings.models
        self.log_tail: deque[str] = deque(maxlen=_LOG_TAIL_LINES)
        self._stdout_closed = False
        self._readers = [
            threading.Thread(
                target=self._read_status, args=[changed], name="stoker-heartbeat", daemon=True
            ),
            threading.Thread(
                target=self._copy_log, args=[write_log], name="stoker-log", daemon=True
            ),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def running(self) -> bool:
        return not self._stdout_closed and self._process.poll() is None

    @property
    def suspended(self) -> bool:
        """Whether SIGSTOP or a debugger has stopped the worker."""
        import psutil  # This import is slow, and would delay every start.

        with suppress(psutil.Error):
            status = psutil.Process(self.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill(self) -> None:
        self._process.kill()

    def drain(self) -> None:
        """Ask the worker to drain. Windows has no SIGTERM, so there it is told to stop at once."""
        if os.name == "nt":
            return self.send_line(b"")
        self._process.terminate()

    def send_line(self, line: bytes) -> None:
        """Send new settings as a line of JSON, or an empty line to stop the worker."""
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def stop(self) -> int:
        """Ask the worker to stop, escalating to SIGTERM and SIGKILL. Return its exit code."""
        process = self._process
        assert process.stdin
        with suppress(OSError), process.stdin:
            process.stdin.write(b"\n")
        for escalate in (process.terminate, process.kill):
            try:
                process.wait(_STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                escalate()
        process.wait()
        for reader in self._readers:
            reader.join(_STOP_TIMEOUT_SECONDS)
        return process.returncode

    def _read_status(self, changed: threading.Event) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self.heartbeats += 1
                if line == READY:
                    self.ready = True
                    changed.set()
                elif line.startswith(MODELS) and line.endswith(b"\n"):
                    encoded = line.removeprefix(MODELS)
                    self.models = msgspec.json.decode(encoded, type=list[CatalogueEntry])
                    changed.set()
        self._stdout_closed = True
        changed.set()

    def _copy_log(self, write_log: Callable[[str], object]) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self.log_tail.append(text := line.decode(errors="replace").rstrip())
                write_log(text)
