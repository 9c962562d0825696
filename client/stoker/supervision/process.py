"""One worker process, and the pipes that tie it to its supervisor."""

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
from stoker_protocol.settings import MODELS, READY, SETTINGS_VARIABLE, WorkerSettings

_KEPT_LINES = 20
_SECONDS_TO_OBEY = 1.0
_BUNDLE_FLAG = "stoker_module_flag"  # What the PyInstaller hook adds to `sys`.

Command = tuple[list[str], dict[str, str]]
"""A process's arguments and environment."""


def check_can_spawn() -> None:
    if not find_spec("llama_cpp"):
        raise WorkerUnavailableError(
            "llama-cpp-python is not installed, so Stoker can only connect to a running worker here"
        )
    # The worker would be a second copy of the app, which would start a third.
    if getattr(sys, "frozen", False) and not hasattr(sys, _BUNDLE_FLAG):
        raise WorkerUnavailableError(
            "This app was frozen without Stoker's PyInstaller hook, so it has no worker to start"
        )


def module_command(module: str, *, outlives_parent: bool = False) -> Command:
    """The command that runs it as `__main__`. In a bundle, `stoker.bundling` must know of it."""
    check_can_spawn()
    fill_standard_streams()  # The child may inherit them.
    if flag := getattr(sys, _BUNDLE_FLAG, None):
        return [sys.executable, flag, module], _bundle_environment(outlives_parent)
    # With -P, no file of the app's shadows a module.
    return [sys.executable, "-P", "-m", module], dict(os.environ)


def _bundle_environment(outlives_parent: bool) -> dict[str, str]:
    """A child of a one-file bundle is one process, which uses the files that the app unpacked.

    Those go when the app ends, so a child that outlives it must unpack its own.
    """
    environment = os.environ | {"PYINSTALLER_SUPPRESS_SPLASH_SCREEN": "1"}
    if outlives_parent:
        environment["PYINSTALLER_RESET_ENVIRONMENT"] = "1"
        # Once the app's folder has gone, any user could put libraries in one of its name.
        environment.pop("LD_LIBRARY_PATH", None)
        if original := environment.pop("LD_LIBRARY_PATH_ORIG", None):
            environment["LD_LIBRARY_PATH"] = original
    return environment


def worker_command(settings: WorkerSettings) -> Command:
    arguments, environment = module_command("stoker_engine")
    # With huge pages, glibc clears a new context's memory three times as fast.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return arguments, environment | {SETTINGS_VARIABLE: msgspec.json.encode(settings).decode()}


class WorkerProcess:
    def __init__(
        self, settings: WorkerSettings, write_log: Callable[[str], object], news: threading.Event
    ) -> None:
        """`news` is set when it becomes ready, has other models, or ends."""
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
        self.models = settings.models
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

    @property
    def suspended(self) -> bool:
        """Whether SIGSTOP or a debugger has stopped it."""
        import psutil  # Importing it takes longer than a start should wait.

        with suppress(psutil.Error):
            status = psutil.Process(self.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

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
                elif line.startswith(MODELS) and line.endswith(b"\n"):
                    listed = line.removeprefix(MODELS)
                    self.models = msgspec.json.decode(listed, type=list[CatalogueEntry])
                    news.set()
        self._hung_up = True
        news.set()

    def _copy_log(self, write_log: Callable[[str], object]) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self.last_lines.append(text := line.decode(errors="replace").rstrip())
                write_log(text)
