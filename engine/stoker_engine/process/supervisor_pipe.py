"""Ties a supervised worker to its supervisor: it says that it lives, and dies when they part."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_STOP = 2


class SupervisorPipe:
    def __init__(self) -> None:
        self._parent = os.getppid()
        self._orders, self._pipe = os.dup(0), os.dup(1)
        # On Windows, a library that looks at standard input as it loads would wait for our read.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)  # Whatever a library prints must not reach the pipe.
        if sys.platform == "linux":
            # This ends even a worker that is frozen when its app is killed.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch(self, stop: Callable[[], object], adopt: Callable[[bytes], object]) -> None:
        """Each line of standard input is new settings. An empty one, or the end, means stop."""

        def wait() -> None:
            with open(self._orders, "rb", closefd=False) as lines:
                while line := lines.readline().strip():
                    adopt(line)
            stop()
            time.sleep(_SECONDS_TO_STOP)
            os._exit(0)

        threading.Thread(target=wait, name="lifeline", daemon=True).start()

    def say(self, line: bytes) -> None:
        if os.getppid() != self._parent:  # A fork of the app can keep the pipes open.
            os._exit(0)
        with suppress(OSError):
            os.write(self._pipe, line)
