"""The process that supervises the shared worker, until that has had no client for a while.

Starts the shared worker's daemon whenever a client needs a worker and no one keeps one.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.config.file import SupervisorConfig
from stoker.core.logs import to_stderr
from stoker.supervision.process import module_command
from stoker.supervision.supervisor import Supervisor, endpoint_lock
from stoker_protocol.errors import StokerError, WorkerUnavailableError
from stoker_protocol.settings import WorkerSettings

_DETACHED = sum(getattr(subprocess, f, 0) for f in ("CREATE_NO_WINDOW", "CREATE_NEW_PROCESS_GROUP"))


class DaemonLauncher:
    def __init__(self, settings: WorkerSettings, policy: SupervisorConfig) -> None:
        self._settings, self._policy = settings, policy
        self._log = Path(settings.home, "run", "shared.log")
        self._busy = threading.Lock()

    def ensure_running(self, on_failure: Callable[[StokerError], object]) -> None:
        """This returns at once, and does nothing while an earlier daemon of its own lives."""

        def run() -> None:
            try:
                if (daemon := self._start()) and daemon.wait() > 0:
                    lines = self._log.read_text("utf-8", "replace").splitlines()[-20:]
                    message = "\n".join(["The shared worker cannot start.", *lines])
                    on_failure(WorkerUnavailableError(message, log=lines))
            except StokerError as error:
                on_failure(error)
            except OSError as cause:
                on_failure(WorkerUnavailableError(f"The shared worker cannot start: {cause}"))
            finally:
                self._busy.release()

        if self._busy.acquire(blocking=False):
            threading.Thread(target=run, name="stoker-summoner", daemon=True).start()

    def _start(self) -> subprocess.Popen[bytes] | None:
        """Of apps that race, one is the starter, until its daemon has become the owner."""
        with endpoint_lock(self._settings.endpoint, "starter") as starts:
            if not starts or self._is_kept():
                return None
            arguments, environment = module_command(
                "stoker.supervision.daemon", outlives_parent=True
            )
            with self._log.open("wb") as log:
                daemon = subprocess.Popen(
                    arguments,
                    env=environment,
                    cwd=self._settings.home,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                    creationflags=_DETACHED,
                )
            assert daemon.stdin
            assert daemon.stdout
            with suppress(OSError), daemon.stdin:
                daemon.stdin.write(msgspec.json.encode((self._settings, self._policy)))
            with daemon.stdout:
                daemon.stdout.readline()
            return daemon

    def _is_kept(self) -> bool:
        """By a supervisor, or by a bare worker, which has only the socket's own lock."""
        endpoint = self._settings.endpoint
        with endpoint_lock(endpoint) as no_supervisor:
            if not no_supervisor:
                return True
        with endpoint_lock(endpoint, "lock") as no_worker:
            return not no_worker


def main() -> int:
    """Its orders come on standard input. It writes a line once it has tried for the endpoint."""
    orders = sys.stdin.buffer.read()
    settings, policy = msgspec.json.decode(orders, type=tuple[WorkerSettings, SupervisorConfig])
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with endpoint_lock(settings.endpoint) as owned:
        os.write(1, b"\n")
        if not owned:
            return 0
        supervisor = Supervisor(settings, policy, to_stderr)
        while supervisor.running and not stopping.wait(0.05):
            pass
        supervisor.stop()
    return int(supervisor.failure is not None)


if __name__ == "__main__":
    sys.exit(main())
