"""Starts one worker process, and talks to it over its standard streams."""

import os
import signal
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
from stoker_protocol.settings import (
    ALIVE,
    BUSY,
    HAND_OVER,
    MIRROR,
    MODELS,
    READY,
    STANDBY_PID,
    STANDING_BY,
    TAKE_OVER,
    WorkerSettings,
)

_LOG_TAIL_LINES = 20
_STOP_TIMEOUT_SECONDS = 1.0
_BUNDLE_FLAG = "stoker_module_flag"  # The attribute that the PyInstaller hook adds to `sys`.

Command = tuple[list[str], dict[str, str]]
"""A process's arguments and environment."""


def check_can_spawn() -> None:
    if not find_spec("stoker_engine"):
        raise WorkerUnavailableError(
            "Only stoker-client is installed, which can connect to a running worker but cannot"
            " start one (see Stoker's docs/install.md)"
        )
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
    # With the KV cache in huge pages, a CPU's attention over long chats has fewer TLB misses.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return arguments, environment | settings.to_variables()


class WorkerProcess:
    """A worker subprocess, with threads that read its heartbeats and its log."""

    def __init__(
        self, settings: WorkerSettings, write_log: Callable[[str], object], changed: threading.Event
    ) -> None:
        """`changed` is set when the worker reports anything but a heartbeat, or exits."""
        arguments, environment = worker_command(settings)
        self._process = subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=settings.listener_store or (),
            # Keep the terminal's Ctrl-C from the worker: the app may use it to stop one answer.
            # Linux applies a starting standby's low priority only within a session (autogroup).
            start_new_session=not settings.keeps_standby,
            process_group=0 if settings.keeps_standby else None,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.pid = self._process.pid
        self.settings = settings
        self.heartbeats = 0
        self.ready = False
        self.busy = True
        self.hands_over = False
        self.models = settings.models
        self.mirror: bytes | None = None
        """The line in which an active worker last listed the models for its standby."""
        self.standing_by = False
        """Whether a standby has loaded the last models that it was sent."""
        self._mirror_sent: bytes | None = None
        self._standby_pid: int | None = None
        self._reloads_sent = self._reloads_done = 0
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
    def reloading(self) -> bool:
        return self._reloads_done < self._reloads_sent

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
            return self._send(b"\n")
        self._process.terminate()

    def reload(self, new: WorkerSettings) -> None:
        """Send the worker the keys and the models of these settings."""
        self._reloads_sent += 1
        settings = msgspec.structs.replace(self.settings.with_keys_of(new), models=new.models)
        self._send(msgspec.json.encode(settings) + b"\n")

    def announce_standby(self, pid: int | None) -> None:
        if pid != self._standby_pid:
            self._standby_pid = pid
            self._send(STANDBY_PID + b"%d\n" % (pid or 0))

    def send_mirror(self, line: bytes) -> None:
        """One line at most is unanswered, so that a frozen standby cannot fill the pipe."""
        if line != self._mirror_sent and (self.standing_by or self._mirror_sent is None):
            self._mirror_sent, self.standing_by = line, False
            self._send(line)

    def hand_over(self) -> None:
        if not self.hands_over:
            self.hands_over = True
            self._send(HAND_OVER)

    def take_over(self) -> None:
        self._send(TAKE_OVER)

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

    def _send(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def _read_status(self, changed: threading.Event) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self.heartbeats += 1
                if line in (ALIVE, BUSY):
                    self.busy = line == BUSY
                    continue
                if line == READY:
                    self.ready = True
                elif line == STANDING_BY:
                    self.standing_by = True
                elif line.startswith(MIRROR) and line.endswith(b"\n"):
                    self.mirror = line
                elif line.startswith(MODELS) and line.endswith(b"\n"):
                    encoded = line.removeprefix(MODELS)
                    self.models = msgspec.json.decode(encoded, type=list[CatalogueEntry])
                    self._reloads_done += 1
                changed.set()
        self._stdout_closed = True
        changed.set()

    def _copy_log(self, write_log: Callable[[str], object]) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self.log_tail.append(text := line.decode(errors="replace").rstrip())
                write_log(text)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
