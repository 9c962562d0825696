"""The daemon that supervises the shared worker, and the launcher that starts it from a client.

The daemon runs this module as `__main__`. It exits when its worker does, after an idle period.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import msgspec

from stoker.config.file import SupervisorConfig
from stoker.core.logs import to_stderr
from stoker.supervision.process import module_command
from stoker.supervision.supervisor import Supervisor, endpoint_lock
from stoker_protocol.errors import StokerError, WorkerUnavailableError
from stoker_protocol.settings import WorkerSettings

_DETACHED = sum(getattr(subprocess, f, 0) for f in ("CREATE_NO_WINDOW", "CREATE_NEW_PROCESS_GROUP"))


class DaemonLauncher:
    """Starts the daemon when a client needs the shared worker and none is running."""

    def __init__(self, settings: WorkerSettings, policy: SupervisorConfig) -> None:
        self._settings, self._policy = settings, policy
        self._log_path = Path(settings.home, "run", "shared.log")
        self._launch_lock = threading.Lock()

    def ensure_running(self, on_failure: Callable[[StokerError], object]) -> None:
        """Start the daemon in the background, unless this launcher's last one is still running."""

        def run() -> None:
            try:
                if (daemon := self._start()) and daemon.wait() > 0:
                    lines = self._log_path.read_text("utf-8", "replace").splitlines()[-20:]
                    message = "\n".join(["The shared worker cannot start.", *lines])
                    on_failure(WorkerUnavailableError(message, log=lines))
            except StokerError as error:
                on_failure(error)
            except OSError as cause:
                on_failure(WorkerUnavailableError(f"The shared worker cannot start: {cause}"))
            finally:
                self._launch_lock.release()

        if self._launch_lock.acquire(blocking=False):
            threading.Thread(target=run, name="stoker-launcher", daemon=True).start()

    def _start(self) -> subprocess.Popen[bytes] | None:
        """Hold the starter lock until the daemon has the owner lock, so racing apps start one."""
        with endpoint_lock(self._settings.endpoint, "starter") as is_starter:
            if not is_starter or self._endpoint_in_use():
                return None
            arguments, environment = module_command(
                "stoker.supervision.daemon", outlives_parent=True
            )
            with self._log_path.open("wb") as log:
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

    def _endpoint_in_use(self) -> bool:
        """A supervisor holds the owner lock. An unsupervised worker holds only the socket's."""
        endpoint = self._settings.endpoint
        with endpoint_lock(endpoint) as no_supervisor:
            if not no_supervisor:
                return True
        with endpoint_lock(endpoint, "lock") as no_worker:
            return not no_worker


def main() -> int:
    """Read the settings from standard input, and supervise a worker until it ends or SIGTERM."""
    encoded = sys.stdin.buffer.read()
    settings, policy = msgspec.json.decode(encoded, type=tuple[WorkerSettings, SupervisorConfig])
    # Unlike `threading.Event`, a `SimpleQueue` is safe to use in a signal handler.
    wakeups: SimpleQueue[str] = SimpleQueue()
    signal.signal(signal.SIGTERM, lambda *_: wakeups.put("stop"))
    with endpoint_lock(settings.endpoint) as owned:
        os.write(1, b"\n")  # This tells the launcher that it can release the starter lock.
        if not owned:
            return 0
        supervisor = Supervisor(settings, policy, to_stderr, on_change=lambda: wakeups.put("check"))
        while supervisor.running and wakeups.get() != "stop":
            pass
        supervisor.stop()
    return int(supervisor.failure is not None)


if __name__ == "__main__":
    sys.exit(main())
