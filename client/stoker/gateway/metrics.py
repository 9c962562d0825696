"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from stoker_protocol.completions import Usage
from stoker_protocol.results import Status

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, *, one_worker: bool) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"stoker_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"stoker_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            name = f"stoker_{name}_seconds"
            return Histogram(name, about, ["model"], registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests for an answer", "client", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens of prompts", "client", "model")
        self._cached = counter(
            "cached_tokens", "Prompt tokens found in the cache", "client", "model"
        )
        self._completion = counter("completion_tokens", "Tokens generated", "client", "model")
        self._restarts = counter("worker_restarts", "New workers since the gateway started")
        self._counted_restarts = 0
        self._first_token = seconds("time_to_first_token", "From a request to its first token")
        self._per_token = seconds("time_per_output_token", "Each answer's mean time per token")
        self._up = gauge("worker_up", "Whether a worker answers")
        self._queue = gauge("queue", "Choices on the worker, of all its clients", "state")
        if not one_worker:
            registry.unregister(self._up)
            registry.unregister(self._queue)
        self.open = gauge("open_requests", "Requests that are being answered")

    def count_request(self, client: str, outcome: str) -> None:
        self._requests.labels(client, outcome).inc()

    def count_usage(self, client: str, model: str, usage: Usage) -> None:
        self._prompt.labels(client, model).inc(usage.prompt_tokens)
        self._cached.labels(client, model).inc(usage.prompt_tokens_details.cached_tokens)
        self._completion.labels(client, model).inc(usage.completion_tokens)
        for histogram, seconds in (
            (self._first_token, usage.extra.time_to_first_token_s),
            (self._per_token, usage.extra.time_per_output_token_s),
        ):
            if seconds:
                histogram.labels(model).observe(seconds)

    def render(self, status: Status | None, restarts: int) -> bytes:
        self._restarts.inc(restarts - self._counted_restarts)
        self._counted_restarts = restarts
        self._up.set(status is not None)
        for state in ("running", "waiting", "paused"):
            self._queue.labels(state).set(getattr(status.queue, state) if status else 0)
        return generate_latest(self._registry)
