"""Keeps a second worker process ready to take over. This runs on the supervisor's thread."""

from collections.abc import Callable

import msgspec

from stoker.supervision.process import WorkerProcess, describe_exit
from stoker_protocol.settings import WorkerSettings

# A standby's start takes about a second of one core. So it waits until the active worker has been
# idle for a moment, but a worker that is never idle gets a standby too.
_IDLE_SECONDS_TO_START = 0.5
_MAX_SECONDS_TO_START = 5.0
_MAX_FAILED_STARTS = 3


class Standby:
    """Starts the standby, tells it which models to load, and replaces it if it dies."""

    def __init__(
        self, start_process: Callable[[WorkerSettings], WorkerProcess], warn: Callable[[str], None]
    ) -> None:
        self._start_process, self._warn = start_process, warn
        self._process: WorkerProcess | None = None
        self._settings: WorkerSettings | None = None
        self._idle_seconds = self._waited_seconds = 0.0
        self._failed_starts = 0

    @property
    def pid(self) -> int | None:
        """The standby's process id, once it has loaded its models."""
        process = self._process
        return process.pid if process and process.standing_by else None

    @property
    def has_failed(self) -> bool:
        """Whether no further standby is started, until the next `reset`."""
        return self._failed_starts >= _MAX_FAILED_STARTS

    def update(
        self, active: WorkerProcess, settings: WorkerSettings, seconds: float, *, urgent: bool
    ) -> None:
        """Keep a standby with these settings. `seconds` have passed since the last call."""
        if settings != self._settings:
            self.reset()
            self._settings = settings
        if (process := self._process) is None:
            self._waited_seconds += seconds
            self._idle_seconds = 0.0 if active.busy else self._idle_seconds + seconds
            is_idle = self._idle_seconds >= _IDLE_SECONDS_TO_START
            is_due = urgent or is_idle or self._waited_seconds >= _MAX_SECONDS_TO_START
            if is_due and self._waited_seconds >= 0 and not self.has_failed:
                self._start(settings)
        elif not process.running:
            self._failed_starts = 0 if process.standing_by else self._failed_starts + 1
            self._warn(f"The standby worker {process.pid} {describe_exit(process.stop())}")
            self._forget()
        elif active.mirror:
            process.send_mirror(active.mirror)

    def promote(self, settings: WorkerSettings) -> WorkerProcess | None:
        """Make the standby the active worker, if it has started and has these settings.

        One that is still starting has a low priority, so a new process can be faster. The settings
        hold the allowed keys, so a standby with other settings must never serve.
        """
        process = self._process
        if process and process.running and process.heartbeats and settings == self._settings:
            self._process = None
            process.take_over()
        else:
            process = None
        self.reset()
        return process

    def delay(self, seconds: float) -> None:
        """Start no standby for this long."""
        self._waited_seconds = -seconds

    def reset(self) -> None:
        """End the standby. It holds nothing that needs an orderly exit."""
        if self._process:
            self._process.kill()
            self._process.stop()
        self._failed_starts = 0
        self._forget()

    def _start(self, settings: WorkerSettings) -> None:
        try:
            self._process = self._start_process(msgspec.structs.replace(settings, standby=True))
        except OSError as cause:
            self._warn(f"The standby worker cannot start: {cause}")
            self._failed_starts += 1
            self._forget()

    def _forget(self) -> None:
        self._process, self._idle_seconds, self._waited_seconds = None, 0.0, 0.0
