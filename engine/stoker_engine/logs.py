"""The worker's log. No prompt or answer is written to it, at any level."""

import logging
import sys

from stoker_protocol.options import LOG_LEVELS, LogLevel

TRACE = LOG_LEVELS["TRACE"]

log = logging.getLogger("stoker_engine")


def start_logging(level: LogLevel) -> None:
    logging.addLevelName(TRACE, "TRACE")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    log.setLevel(LOG_LEVELS[level])
