"""Keeps one worker running at an endpoint. The supervisor runs on its own thread."""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from stoker.config.file import SupervisorConfig
from stoker.supervision.process import WorkerProcess, describe_exit
from stoker.supervision.standby import Standby
from stoker_protocol.errors import ConfigError, WorkerUnavailableError
from stoker_protocol.options import LOG_LEVELS
from stoker_protocol.service import LogFormatter
from stoker_protocol.settings import CANNOT_START, IDLE, SUSPENDED, WorkerSettings

_TICK_SECONDS = 0.25
_STOPPED_SHARE = 0.1  # The part of `hang_seconds` for which a worker may stay stopped.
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


class HeartbeatMonitor:
    """Tells from a worker's heartbeats whether it is frozen.

    Silence is counted in ticks and not by the clock, so a system suspend is not seen as a hang.
    """

    def __init__(self, worker: WorkerProcess, start_timeout: float) -> None:
        self._worker, self._start_timeout = worker, start_timeout
        self._heartbeats = worker.heartbeats
        self.silent_seconds = 0.0
        self.is_stopped = False
        """Whether the worker was stopped from outside, which is no request's fault."""

    @property
    def healthy(self) -> bool:
        return self._heartbeats > 0 and self.silent_seconds < 1

    def is_frozen_after(self, seconds: float) -> bool:
        """A silent worker may only be short of CPU time or memory, unless it has been stopped."""
        worker, hang_seconds = self._worker, self._worker.settings.stall_seconds
        is_silent = worker.heartbeats == self._heartbeats
        self._heartbeats = worker.heartbeats
        self.silent_seconds = self.silent_seconds + seconds if is_silent else 0.0
        is_late = self.silent_seconds >= max(hang_seconds * _STOPPED_SHARE, 1)
        self.is_stopped = is_late and worker.suspended
        limit = hang_seconds if worker.heartbeats else self._start_timeout
        return self.is_stopped or self.silent_seconds > limit


class Supervisor:
    """Runs a worker, and replaces it when it dies or hangs, or for new settings or code."""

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
        """The last settings with which a worker became ready, or else the first."""
        self._requested = settings
        """The latest settings from `reconfigure`. Their keys apply to every later worker."""
        self._successor: WorkerSettings | None = None
        """The settings of the worker that is to replace the active one, until it is ready."""
        self.models = settings.models
        """The last model list that a worker accepted. The next worker starts with it."""
        self._reconfigured = self._upgrade_requested = False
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
        self._standby = Standby(self._start_process, self._warn)
        self._listener_store: tuple[socket.socket, socket.socket] | None = None
        # On Linux, a worker is killed when the thread that started it ends, so this one starts all.
        self._thread = threading.Thread(target=self._run, name="stoker-supervisor", daemon=True)
        self._thread.start()

    def reconfigure(self, settings: WorkerSettings) -> None:
        """Give the worker new keys and models. If more has changed, hand over to a new worker."""
        self._requested, self._reconfigured = settings, True
        self._wakeup.set()

    def upgrade(self) -> None:
        """Hand over to a new process, which runs the code that is installed now."""
        self._upgrade_requested = True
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
            if self._settings.keeps_standby and os.name == "posix":
                self._listener_store = socket.socketpair(type=socket.SOCK_DGRAM)
            self._supervise()
        except OSError as cause:
            self._give_up(str(cause), [])
        finally:
            self._standby.reset()
            for end in self._listener_store or ():
                end.close()
            self.running = False
            self._on_change()

    def _supervise(self) -> None:
        backoff, failed_starts = Backoff(self._policy), 0
        worker = self._start_process(self._next_settings)
        successor = None
        while True:
            self._watch(worker, successor)
            self.healthy = False
            code = worker.stop()
            if self._stopping.is_set() or self._draining or code == IDLE:
                return
            # A worker may be killed, or hand over, just as it is suspended.
            if code == SUSPENDED or self._settings.suspension_file.exists():
                self._standby.reset()  # It may hold the device too.
            if code == SUSPENDED:
                successor, worker = self._successor, self._start_process(self._next_settings)
                continue
            if worker.ready and code not in _NON_CRASH_CODES:
                self._record_crash(f"It {describe_exit(code)}")
            failed_starts = 0 if worker.ready else failed_starts + 1
            misconfigured = code == CANNOT_START and not self.ready.is_set()
            max_starts = _MAX_KILLED_STARTS if code in _KILLED_CODES else _MAX_FAILED_STARTS
            if misconfigured or failed_starts >= max_starts:
                return self._give_up(f"it {describe_exit(code)}", list(worker.log_tail), code)
            if successor and not worker.ready:
                self._successor = None
                self._warn("The new worker has failed, so the earlier settings apply again")
            is_hand_over = code == 0 and worker.hands_over
            if code == 0 and not is_hand_over:
                self._standby.reset()  # An operator who stops a worker expects the installed code.
            successor, ended = self._successor, f"Worker {worker.pid} {describe_exit(code)}."
            delay = 0.0 if is_hand_over else backoff.next_delay(time.monotonic())
            if promoted := self._standby.promote(self._next_settings):
                self._standby.delay(delay)
                level = logging.INFO if is_hand_over else logging.WARNING
                self._report(level, f"{ended} The standby {promoted.pid} takes over.")
            else:
                self._warn(f"{ended} Starting another{f' in {delay:g} s' if delay else ''}.")
                if self._stopping.wait(delay) or self._draining:
                    return
            worker = promoted or self._start_process(self._next_settings)

    @property
    def _next_settings(self) -> WorkerSettings:
        return self._with_live_settings(self._successor or self._settings)

    def _with_live_settings(self, settings: WorkerSettings) -> WorkerSettings:
        return msgspec.structs.replace(settings.with_keys_of(self._requested), models=self.models)

    def _start_process(self, settings: WorkerSettings) -> WorkerProcess:
        if store := self._listener_store:
            descriptors = (store[0].fileno(), store[1].fileno())
            settings = msgspec.structs.replace(settings, listener_store=descriptors)
        return WorkerProcess(settings, self._forward_log, self._wakeup)

    def _watch(self, worker: WorkerProcess, successor: WorkerSettings | None) -> None:
        """Monitor the worker until it exits, hangs or must stop.

        `successor` holds this worker's settings if they are new, and apply once it is ready.
        """
        monitor, draining = HeartbeatMonitor(worker, self._start_timeout), False
        while worker.running and not self._stopping.is_set():
            seconds = 0.0 if self._wakeup.wait(_TICK_SECONDS) else _TICK_SECONDS
            self._wakeup.clear()
            self.models = worker.models
            if worker.ready:
                self.ready.set()
                self._start_timeout = self._policy.hang_seconds
                if successor:
                    self._settings, successor = successor, None
                    if self._successor is self._settings:
                        self._successor = None
            if not worker.running:
                break
            if monitor.is_frozen_after(seconds):
                self._end_frozen(worker, monitor)
                break
            self.healthy = monitor.healthy
            self._on_change()
            self._apply_requests(worker)
            if self._draining and not draining:
                draining = True
                self._standby.reset()
                worker.drain()
            if worker.ready and not draining:
                self._update_standby(worker, seconds)

    def _end_frozen(self, worker: WorkerProcess, monitor: HeartbeatMonitor) -> None:
        self._warn(f"Worker {worker.pid} has been silent for {monitor.silent_seconds:.0f} s")
        # A cold disk can make a healthy worker slow to start, so give the next more time.
        self._start_timeout *= 1 if worker.heartbeats else 2
        if worker.heartbeats and not monitor.is_stopped:
            self._record_crash("It had hung")
        worker.kill()

    def _apply_requests(self, worker: WorkerProcess) -> None:
        if self._reconfigured:
            self._reconfigured, new = False, self._requested
            worker.reload(new)
            if self._with_live_settings(new) != self._next_settings:
                self._successor = new
        if self._upgrade_requested:
            self._upgrade_requested = False
            self._standby.reset()
            self._successor = msgspec.structs.replace(self._successor or self._settings)

    def _update_standby(self, worker: WorkerProcess, seconds: float) -> None:
        standby, replacing = self._standby, self._successor is not None
        if (replacing or self._settings.keeps_standby) and not worker.reloading:
            standby.update(worker, self._next_settings, seconds, urgent=replacing)
        if replacing and standby.has_failed:
            self._successor = None
            standby.reset()
            self._warn(f"No new worker starts, so worker {worker.pid} stays, with its settings")
        worker.announce_standby(None if replacing else standby.pid)
        if replacing and standby.pid and not worker.reloading:
            worker.hand_over()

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
        self._report(logging.WARNING, message)

    def _report(self, level: int, message: str) -> None:
        if level >= LOG_LEVELS[self._settings.log_level]:
            self._log(self._formatter.line(level, message))

    def _forward_log(self, line: str) -> None:
        """Pass on a line of the worker's log. Raw output from native libraries is formatted."""
        is_record = line.startswith("{")
        self._log(line if is_record else self._formatter.announcement(logging.ERROR, line))

    def _log(self, line: str) -> None:
        with suppress(OSError, ValueError):  # A full disk or closed terminal must not be fatal.
            self._write_log(line)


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
