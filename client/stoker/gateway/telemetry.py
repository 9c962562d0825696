"""The gateway's request log and its Prometheus metrics."""

import logging
import math
import time
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import Scope

from stoker.core.logs import log
from stoker.gateway.adapter import HttpError
from stoker_protocol.completions import Usage
from stoker_protocol.results import Status

_LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)
_WARNINGS_PER_MINUTE = 30
_MAX_LOGGED_PATH = 200
_MAX_LOGGED_IGNORED = 1000  # Callers choose these names, so they could fill the memory and the log.


class Telemetry:
    """Logs and counts each request, and renders the metrics."""

    def __init__(self, *, worker_gauges: bool) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"stoker_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"stoker_{name}", about, labels, registry=registry)

        def latency(name: str, about: str) -> Histogram:
            name = f"stoker_{name}_seconds"
            return Histogram(name, about, ["model"], registry=registry, buckets=_LATENCY_BUCKETS)

        self._requests = counter("requests", "Requests for an answer", "client", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens of prompts", "client", "model")
        self._cached = counter("cached_tokens", "Prompt tokens from the cache", "client", "model")
        self._completion = counter("completion_tokens", "Tokens generated", "client", "model")
        self._restarts = counter("worker_restarts", "New workers since the gateway started")
        self._counted_restarts = 0
        self._first_token = latency("time_to_first_token", "From a request to its first token")
        self._per_token = latency("time_per_output_token", "Each answer's mean time per token")
        self._up = gauge("worker_up", "Whether a worker answers")
        self._suspended = gauge("worker_suspended", "Whether the worker has lent its device")
        self._queue = gauge("queue", "Choices on the worker, of all its clients", "state")
        if not worker_gauges:
            registry.unregister(self._up)
            registry.unregister(self._suspended)
            registry.unregister(self._queue)
        self.open_requests = gauge("open_requests", "Requests that are being answered")
        self._warning_times = deque([-math.inf] * _WARNINGS_PER_MINUTE, _WARNINGS_PER_MINUTE)
        self._logged_ignored: set[tuple[str, str]] = set()

    def record_request(
        self, scope: Scope, request_id: str, client: str, outcome: str, seconds: float
    ) -> None:
        self._requests.labels(client, outcome).inc()
        fields = _log_fields(scope, request_id, client, outcome) | {"seconds": round(seconds, 3)}
        line = "%(request_id)s: %(client)s %(path)s: %(outcome)s after %(seconds).2f s"
        log.info(line, fields, extra=fields)

    def record_denial(self, scope: Scope, request_id: str, client: str, error: HttpError) -> None:
        self._requests.labels(client, error.outcome).inc()
        fields = _log_fields(scope, request_id, client, error.outcome)
        line = "%(request_id)s: %(client)s %(path)r: %(outcome)s (%(status)d) from %(address)s"
        log.log(self._denial_level(), line, fields | {"status": error.status}, extra=fields)

    def record_ignored(self, path: str, client: str, names: list[str]) -> None:
        """Warn of each ignored field the first time that a route gets it."""
        logged = self._logged_ignored
        new = [name for name in names if (path, name) not in logged]
        if new and len(logged) < _MAX_LOGGED_IGNORED:
            logged.update((path, name) for name in new)
            log.warning("%s %s: ignoring %s", client, path, ", ".join(new))

    def record_usage(self, client: str, model: str, usage: Usage) -> None:
        self._prompt.labels(client, model).inc(usage.prompt_tokens)
        self._cached.labels(client, model).inc(usage.prompt_tokens_details.cached_tokens)
        self._completion.labels(client, model).inc(usage.completion_tokens)
        for histogram, seconds in (
            (self._first_token, usage.extra.time_to_first_token_s),
            (self._per_token, usage.extra.time_per_output_token_s),
        ):
            if seconds:
                histogram.labels(model).observe(seconds)

    def render_metrics(self, status: Status | None, restarts: int) -> bytes:
        self._restarts.inc(restarts - self._counted_restarts)
        self._counted_restarts = restarts
        self._up.set(status is not None)
        self._suspended.set(bool(status and status.suspensions))
        for state in ("running", "waiting", "paused"):
            self._queue.labels(state).set(getattr(status.queue, state) if status else 0)
        return generate_latest(self._registry)

    def _denial_level(self) -> int:
        """Warnings are rate-limited, because anyone can cause a denial and so flood the log."""
        if (now := time.monotonic()) - self._warning_times[0] < 60:
            return logging.INFO
        self._warning_times.append(now)
        return logging.WARNING


def _log_fields(scope: Scope, request_id: str, client: str, outcome: str) -> dict[str, object]:
    return {
        "request_id": request_id,
        "client": client,
        "path": scope["path"][:_MAX_LOGGED_PATH],
        "outcome": outcome,
        "address": peer[0] if (peer := scope.get("client")) else None,
    }
