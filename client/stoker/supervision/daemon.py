"""The process that supervises the shared worker, until that has had no client for a while."""

import os
import signal
import sys
import threading
from functools import partial

import msgspec

from stoker.config import Supervision
from stoker.supervision.ownership import owning
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.settings import WorkerSettings


def main() -> int:
    """Its orders come on standard input. It writes a line once it has tried for the endpoint."""
    orders = sys.stdin.buffer.read()
    settings, policy = msgspec.json.decode(orders, type=tuple[WorkerSettings, Supervision])
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with owning(settings.endpoint) as owned:
        os.write(1, b"\n")
        if not owned:
            return 0
        say = partial(print, file=sys.stderr, flush=True)
        supervisor = Supervisor(settings, policy, say)
        while supervisor.running and not stopping.wait(0.05):
            pass
        supervisor.stop()
    return int(supervisor.failure is not None)


if __name__ == "__main__":
    sys.exit(main())
