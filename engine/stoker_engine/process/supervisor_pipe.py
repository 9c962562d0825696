"""The pipes to the supervisor. The worker sends heartbeats, and exits when its input closes."""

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
    """Takes over standard input and output, which the supervisor has connected to pipes."""

    def __init__(self) -> None:
        self._parent = os.getppid()
        self._input, self._output = os.dup(0), os.dup(1)
        # On Windows, a library that inspects standard input would block behind our pending read.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)  # Whatever a library prints must not reach the pipe.
        if sys.platform == "linux":
            # This ends even a worker that is frozen when its app is killed.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def listen(self, on_stop: Callable[[], object], on_line: Callable[[bytes], object]) -> None:
        """Pass on each input line. An empty line or the end of input means stop."""

        def read_lines() -> None:
            with open(self._input, "rb", closefd=False) as lines:
                while (line := lines.readline()).strip():
                    on_line(line)
            on_stop()
            time.sleep(_SECONDS_TO_STOP)
            os._exit(0)

        threading.Thread(target=read_lines, name="supervisor-pipe", daemon=True).start()

    def send(self, line: bytes) -> None:
        if os.getppid() != self._parent:  # A fork of a dead parent can keep the pipes open.
            os._exit(0)
        with suppress(OSError):
            os.write(self._output, line)
