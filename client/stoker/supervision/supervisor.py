"""Keeps one worker running, from a thread of its own.

A lock that says who keeps a worker at an endpoint, even between one worker and the next.

The system releases it when its holder dies, so it is never stale.
"""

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
from stoker_protocol.settings import CANNOT_START, IDLE, WorkerSettings

_TICK = 0.25
_WINDOW = 60.0
_FIRST_BACKOFF = 0.5
_FAILED_STARTS = 3
_KILLED_STARTS = 10  # A kill says less about the next start than a crash does.
_KILLS = (-9, -15)
_STOPPED_FROM_OUTSIDE = (0, *_KILLS)


class Backoff:
    def __init__(self, policy: SupervisorConfig) -> None:
        self._policy = policy
        self._restarts: deque[float] = deque()

    def next_delay(self, now: float) -> float:
        while self._restarts and now - self._restarts[0] > _WINDOW:
            self._restarts.popleft()
        excess = len(self._restarts) - self._policy.immediate_restarts
        self._restarts.append(now)
        if excess < 0:
            return 0.0
        return min(_FIRST_BACKOFF * 2.0 ** min(excess, 32), self._policy.max_backoff_seconds)


class Supervisor:
    def __init__(
        self,
        settings: WorkerSettings,
        policy: SupervisorConfig,
        write_log: Callable[[str], object],
        on_give_up: Callable[[WorkerUnavailableError], object] = lambda _: None,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        """The supervisor's thread calls `on_change` after each check of the worker, and last."""
        self._settings = settings
        self.models = settings.models
        """The last that a worker has taken, which are what the next one starts with."""
        self._reconfigured = False
        self._policy = policy
        self._write_log = write_log
        self._on_give_up, self._on_change = on_give_up, on_change
        self.running = True
        self._time_to_start = policy.hang_seconds
        self._news = threading.Event()
        self._stopping = threading.Event()
        self.ready = threading.Event()
        """Set once the first worker is ready."""
        self.healthy = False
        """Whether a worker has just given a sign of life, which one that has hung does not."""
        self._draining = False
        self._formatter = LogFormatter(settings.log_format)
        self.failure: WorkerUnavailableError | None = None
        # On Linux, a worker dies with the thread that started it.
        self._thread = threading.Thread(target=self._run, name="stoker-supervisor", daemon=True)
        self._thread.start()

    def reconfigure(self, settings: WorkerSettings) -> None:
        self._settings, self._reconfigured = settings, True
        self._news.set()

    def drain(self) -> None:
        """Let the worker finish what it has, up to its deadline, and start no other."""
        self._draining = True
        self._news.set()

    def stop(self) -> None:
        self._stopping.set()
        self._news.set()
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
                worker = WorkerProcess(settings, self._pass_on, self._news)
            except OSError as cause:
                return self._give_up(str(cause), [])
            self._watch(worker)
            self.healthy = False
            code = worker.finish()
            if self._stopping.is_set() or self._draining or code == IDLE:
                return
            if worker.ready and code not in _STOPPED_FROM_OUTSIDE:
                self._note_crash(f"It {_describe(code)}")
            failed_starts = 0 if worker.ready else failed_starts + 1
            hopeless = code == CANNOT_START and not self.ready.is_set()
            if hopeless or failed_starts >= (_KILLED_STARTS if code in _KILLS else _FAILED_STARTS):
                return self._give_up(f"it {_describe(code)}", list(worker.last_lines), code)
            delay = backoff.next_delay(time.monotonic())
            when = f" in {delay:g} s" if delay else ""
            self._warn(f"Worker {worker.pid} {_describe(code)}. Starting another{when}.")
            if self._stopping.wait(delay) or self._draining:
                return

    def _watch(self, worker: WorkerProcess) -> None:
        """Silence is counted in ticks and not read from a clock, so that a suspend is no hang."""
        heard, silent, draining = 0, 0.0, False
        while worker.running and not self._stopping.is_set():
            self._news.wait(_TICK)
            self._news.clear()
            if worker.ready:
                self.ready.set()
            silent = silent + _TICK if worker.signs_of_life == heard else 0.0
            heard = worker.signs_of_life
            self.healthy = heard > 0 and silent < 1
            self.models = worker.models
            self._on_change()
            if self._reconfigured:
                self._reconfigured = False
                worker.tell(msgspec.json.encode(self._settings))
            if self._draining and not draining:
                draining = True
                worker.drain()
            if silent > (self._policy.hang_seconds if heard else self._time_to_start):
                self._warn(f"Worker {worker.pid} has been silent for {silent:.0f} s")
                # A cold disk can make a sound worker slow to start, so the next gets longer.
                self._time_to_start *= 1 if heard else 2
                if heard and not worker.suspended:
                    self._note_crash("It had hung")
                return worker.kill()
        if worker.ready:
            self._time_to_start = self._policy.hang_seconds

    def _note_crash(self, reason: str) -> None:
        """Tell the next worker, which tells the clients. See `stoker_engine.server.exit_log`."""
        with suppress(OSError), self._settings.exit_log.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(reason.encode())

    def _give_up(self, why: str, lines: list[str], code: int | None = None) -> None:
        message = "\n".join([f"The worker cannot start: {why}.", *lines])
        self.failure = WorkerUnavailableError(message, log=lines, exit_code=code)
        self._on_give_up(self.failure)

    def _warn(self, message: str) -> None:
        if self._settings.log_level not in ("ERROR", "SILENT"):
            self._log(self._formatter.line(logging.WARNING, message))

    def _pass_on(self, line: str) -> None:
        """What a dying worker's libraries print is in no format."""
        is_record = line.startswith("{")
        self._log(line if is_record else self._formatter.announcement(logging.ERROR, line))

    def _log(self, line: str) -> None:
        with suppress(OSError, ValueError):  # A full disk or a closed terminal stops no worker.
            self._write_log(line)


def _describe(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


@contextmanager
def endpoint_lock(endpoint: str, role: str = "owner", seconds: float = 0) -> Iterator[bool]:
    """Yield whether this process has the role now. Only an endpoint with a path has roles."""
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
