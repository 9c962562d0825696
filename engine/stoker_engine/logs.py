"""The worker's log. No prompt or answer is written to it, at any level."""

import logging
import sys

from stoker_protocol.options import LOG_LEVELS, LogLevel
from stoker_protocol.service import LogFormat, LogFormatter

TRACE = LOG_LEVELS["TRACE"]

log = logging.getLogger("stoker_engine")


def start_logging(level: LogLevel, kind: LogFormat) -> None:
    logging.addLevelName(TRACE, "TRACE")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LogFormatter(kind))
    log.addHandler(handler)
    log.propagate = False
    log.setLevel(LOG_LEVELS[level])


def about(request_id: str) -> dict[str, str]:
    """The `extra` of a line about one request."""
    return {"request_id": request_id}
