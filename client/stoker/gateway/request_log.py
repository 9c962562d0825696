"""Records how each request ended, in the log and in the metrics."""

import logging
import math
import time
from collections import deque

from starlette.responses import Response
from starlette.types import Scope

from stoker.core.call import new_id
from stoker.gateway.failures import Failure
from stoker.gateway.metrics import Metrics
from stoker.logs import log

_WARNINGS_PER_MINUTE = 30
_LONGEST_PATH = 200


class RequestLog:
    """Writes a line for each answered or denied request, and counts it."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._warned_at = deque([-math.inf] * _WARNINGS_PER_MINUTE, _WARNINGS_PER_MINUTE)

    def record(
        self, scope: Scope, request_id: str, client: str, outcome: str, seconds: float
    ) -> None:
        self._metrics.count_request(client, outcome)
        facts = _facts(scope, request_id, client, outcome) | {"seconds": round(seconds, 3)}
        line = "%(request_id)s: %(client)s %(path)s: %(outcome)s after %(seconds).2f s"
        log.info(line, facts, extra=facts)

    def deny(self, scope: Scope, client: str, failure: Failure) -> Response:
        """Record a request that a guard refuses, and return its response."""
        self._metrics.count_request(client, failure.outcome)
        facts = _facts(scope, request_id := new_id(), client, failure.outcome)
        line = "%(request_id)s: %(client)s %(path)r: %(outcome)s (%(status)d) from %(address)s"
        log.log(self._denial_level(), line, facts | {"status": failure.status}, extra=facts)
        return failure.response_to(request_id)

    def _denial_level(self) -> int:
        """Anyone can cause a denial, so only so many are warnings. The rest are logged as INFO."""
        if (now := time.monotonic()) - self._warned_at[0] < 60:
            return logging.INFO
        self._warned_at.append(now)
        return logging.WARNING


def _facts(scope: Scope, request_id: str, client: str, outcome: str) -> dict[str, object]:
    return {
        "request_id": request_id,
        "client": client,
        "path": scope["path"][:_LONGEST_PATH],
        "outcome": outcome,
        "address": peer[0] if (peer := scope.get("client")) else None,
    }
