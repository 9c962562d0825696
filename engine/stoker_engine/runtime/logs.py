"""The worker's log. No prompt or answer is written to it, at any level."""

import logging

from stoker_protocol.options import LOG_LEVELS, LogLevel
from stoker_protocol.service import LogFormat, log_to_stderr

TRACE = LOG_LEVELS["TRACE"]

log = logging.getLogger("stoker_engine")


def start_logging(level: LogLevel, kind: LogFormat) -> None:
    logging.addLevelName(TRACE, "TRACE")
    log_to_stderr(kind)
    log.setLevel(LOG_LEVELS[level])


def request_extra(request_id: str) -> dict[str, str]:
    """The `extra` argument for a log line about one request."""
    return {"request_id": request_id}
