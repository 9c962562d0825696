"""The client's logger and standard streams. Only Stoker's own services configure logging."""

import logging
import os
import sys
from collections.abc import Callable

from stoker_protocol.options import LOG_LEVELS, LogLevel
from stoker_protocol.service import LogFormat, log_to_stderr

log = logging.getLogger("stoker")


def to_stderr(line: str) -> None:
    """Write a line in one call, so that it cannot be interleaved with another thread's."""
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()


def start_logging(level: LogLevel, kind: LogFormat) -> Callable[[str], None]:
    """Log Stoker's records at `level`, and other libraries' only from warnings up.

    Returns a function that prints a line for the operator at any log level.
    """
    formatter = log_to_stderr(kind)
    log.setLevel(LOG_LEVELS[level])
    return lambda message: to_stderr(formatter.announcement(logging.INFO, message))


def fill_standard_streams() -> None:
    """Open the null device in place of each closed standard stream.

    Otherwise a new socket or pipe could get that descriptor, and `print` would write into it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
