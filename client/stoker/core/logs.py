"""The client's logger. Only a service configures it: an app's logging is the app's own.

Keeps the numbers of closed standard streams from being given to sockets and pipes.
"""

import logging
import os
import sys
from collections.abc import Callable

from stoker_protocol.options import LOG_LEVELS, LogLevel
from stoker_protocol.service import LogFormat, log_to_stderr

log = logging.getLogger("stoker")


def to_stderr(line: str) -> None:
    """In one write, or another thread's line could land in the middle."""
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()


def start_logging(level: LogLevel, kind: LogFormat) -> Callable[[str], None]:
    """Libraries keep to warnings. Returns what announces a line, whatever the level."""
    formatter = log_to_stderr(kind)
    log.setLevel(LOG_LEVELS[level])
    return lambda message: to_stderr(formatter.announcement(logging.INFO, message))


def fill_standard_streams() -> None:
    """Open the null device as each that is closed, or a print could land in one of our sockets."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
