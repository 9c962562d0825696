"""The process that supervises the shared worker, until that has had no client for a while."""

import os
import signal
import sys
import threading

import msgspec

from stoker.config.file import SupervisorConfig
from stoker.core.logs import to_stderr
from stoker.supervision.ownership import owning
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.settings import WorkerSettings


def main() -> int:
    """Its orders come on standard input. It writes a line once it has tried for the endpoint."""
    orders = sys.stdin.buffer.read()
    settings, policy = msgspec.json.decode(orders, type=tuple[WorkerSettings, SupervisorConfig])
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with owning(settings.endpoint) as owned:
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
