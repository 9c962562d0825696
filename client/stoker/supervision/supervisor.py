"""Keeps one worker running at an endpoint. The supervisor runs on its own thread."""

import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from stoker.config.file import SupervisorConfig
from stoker.supervision.process import WorkerProcess
from stoker_protocol.errors import ConfigError, WorkerUnavailableError
from stoker_protocol.service import LogFormatter
from stoker_protocol.settings import CANNOT_START, IDLE, SUSPENDED, WorkerSettings

_TICK_SECONDS = 0.25
_RESTART_WINDOW_SECONDS = 60.0
_FIRST_BACKOFF_SECONDS = 0.5
_MAX_FAILED_STARTS = 3
_MAX_KILLED_STARTS = 10  # A killed start is less likely than a crashed one to fail again.
_KILLED_CODES = (-9, -15)
_NON_CRASH_CODES = (0, *_KILLED_CODES)


class Backoff:
    """Computes restart delays: none at first, then doubling while restarts are frequent."""

    def __init__(self, policy: SupervisorConfig) -> None:
        self._policy = policy
        self._restarts: deque[float] = deque()

    def next_delay(self, now: float) -> float:
        while self._restarts and now - self._restarts[0] > _RESTART_WINDOW_SECONDS:
            self._restarts.popleft()
        excess = len(self._restarts) - self._policy.immediate_restarts
        self._restarts.append(now)
        if excess < 0:
            return 0.0
        return min(
            _FIRST_BACKOFF_SECONDS * 2.0 ** min(excess, 32), self._policy.max_backoff_seconds
        )


class Supervisor:
    """Runs a worker, and replaces it when it dies or hangs."""

    def __init__(
        self,
        settings: WorkerSettings,
        policy: SupervisorConfig,
        write_log: Callable[[str], object],
        on_give_up: Callable[[WorkerUnavailableError], object] = lambda _: None,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_change` runs on the supervisor's thread, after each health check and at its end."""
        self._settings = settings
        self.models = settings.models
        """The last model list that a worker accepted. The next worker starts with it."""
        self._reconfigured = False
        self._policy = policy
        self._write_log = write_log
        self._on_give_up, self._on_change = on_give_up, on_change
        self.running = True
        self._start_timeout = policy.hang_seconds
        self._wakeup = threading.Event()
        self._stopping = threading.Event()
        self.ready = threading.Event()
        """Set once the first worker is ready."""
        self.healthy = False
        """Whether the worker has sent a heartbeat in the last second."""
        self._draining = False
        self._formatter = LogFormatter(settings.log_format)
        self.failure: WorkerUnavailableError | None = None
        # On Linux, a worker is killed when the thread that started it ends, so this one starts all.
        self._thread = threading.Thread(target=self._run, name="stoker-supervisor", daemon=True)
        self._thread.start()

    def reconfigure(self, settings: WorkerSettings) -> None:
        self._settings, self._reconfigured = settings, True
        self._wakeup.set()

    def drain(self) -> None:
        """Let the worker finish its open requests, up to its deadline, and do not restart it."""
        self._draining = True
        self._wakeup.set()

    def stop(self) -> None:
        self._stopping.set()
        self._wakeup.set()
        self._thread.join(5)

    def _run(self) -> None:
        try:
            self._supervise()
        finally:
            self.running = False
            self._on_change()

    def _supervise(self) -> None:
        backoff, failed_starts = Backoff(self._policy), 0
        while True:
            settings = msgspec.structs.replace(self._settings, models=self.models)
            try:
                worker = WorkerProcess(settings, self._forward_log, self._wakeup)
            except OSError as cause:
                return self._give_up(str(cause), [])
            self._watch(worker)
            self.healthy = False
            code = worker.stop()
            if self._stopping.is_set() or self._draining or code == IDLE:
                return
            if code == SUSPENDED:
                continue
            if worker.ready and code not in _NON_CRASH_CODES:
                self._record_crash(f"It {_describe_exit(code)}")
            failed_starts = 0 if worker.ready else failed_starts + 1
            misconfigured = code == CANNOT_START and not self.ready.is_set()
            max_starts = _MAX_KILLED_STARTS if code in _KILLED_CODES else _MAX_FAILED_STARTS
            if misconfigured or failed_starts >= max_starts:
                return self._give_up(f"it {_describe_exit(code)}", list(worker.log_tail), code)
            delay = backoff.next_delay(time.monotonic())
            when = f" in {delay:g} s" if delay else ""
            self._warn(f"Worker {worker.pid} {_describe_exit(code)}. Starting another{when}.")
            if self._stopping.wait(delay) or self._draining:
                return

    def _watch(self, worker: WorkerProcess) -> None:
        """Monitor the worker until it exits, hangs or must stop.

        Silence is counted in ticks and not by the clock, so a system suspend is not seen as a hang.
        """
        heartbeats, silent_seconds, draining = 0, 0.0, False
        while worker.running and not self._stopping.is_set():
            self._wakeup.wait(_TICK_SECONDS)
            self._wakeup.clear()
            if worker.ready:
                self.ready.set()
            silent_seconds = (
                silent_seconds + _TICK_SECONDS if worker.heartbeats == heartbeats else 0.0
            )
            heartbeats = worker.heartbeats
            self.healthy = heartbeats > 0 and silent_seconds < 1
            self.models = worker.models
            self._on_change()
            if self._reconfigured:
                self._reconfigured = False
                worker.send_line(msgspec.json.encode(self._settings))
            if self._draining and not draining:
                draining = True
                worker.drain()
            if silent_seconds > (self._policy.hang_seconds if heartbeats else self._start_timeout):
                self._warn(f"Worker {worker.pid} has been silent for {silent_seconds:.0f} s")
                # A cold disk can make a healthy worker slow to start, so give the next more time.
                self._start_timeout *= 1 if heartbeats else 2
                if heartbeats and not worker.suspended:
                    self._record_crash("It had hung")
                return worker.kill()
        if worker.ready:
            self._start_timeout = self._policy.hang_seconds

    def _record_crash(self, reason: str) -> None:
        """Append to the exit log, from which the next worker tells clients of the crash."""
        with suppress(OSError), self._settings.exit_log.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(reason.encode())

    def _give_up(self, reason: str, lines: list[str], code: int | None = None) -> None:
        message = "\n".join([f"The worker cannot start: {reason}.", *lines])
        self.failure = WorkerUnavailableError(message, log=lines, exit_code=code)
        self._on_give_up(self.failure)

    def _warn(self, message: str) -> None:
        if self._settings.log_level not in ("ERROR", "SILENT"):
            self._log(self._formatter.line(logging.WARNING, message))

    def _forward_log(self, line: str) -> None:
        """Pass on a line of the worker's log. Raw output from native libraries is formatted."""
        is_record = line.startswith("{")
        self._log(line if is_record else self._formatter.announcement(logging.ERROR, line))

    def _log(self, line: str) -> None:
        with suppress(OSError, ValueError):  # A full disk or closed terminal must not be fatal.
            self._write_log(line)


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


@contextmanager
def endpoint_lock(endpoint: str, role: str = "owner", seconds: float = 0) -> Iterator[bool]:
    """Try to take one of an endpoint's file locks, and yield whether that succeeded.

    A supervisor holds the "owner" lock, also between one worker and the next. The system releases a
    lock when its holder dies, so none is ever stale. An endpoint with no path always yields True.
    """
    from filelock import FileLock, Timeout

    scheme, _, path = endpoint.partition("://")
    if scheme not in ("ipc", "file") or path.startswith("@"):
        yield True
        return
    lock = FileLock(f"{path}.{role}", timeout=seconds, mode=0o600)
    try:
        Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        pass
    except OSError as cause:
        raise ConfigError(f"Cannot write to {cause.filename}: {cause.strerror}") from None
    try:
        yield lock.is_locked
    finally:
        lock.release()
