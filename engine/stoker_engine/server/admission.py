"""Admission control: refuses a request that is over a limit, before any work is done for it."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

from stoker_protocol.errors import InvalidRequestError, OverloadedError
from stoker_protocol.options import Sampling
from stoker_protocol.requests import Body
from stoker_protocol.settings import Limits

_UNANSWERED_PER_STREAM = 8


class SharedLimit:
    """A limit that all clients share, and that a few of them cannot use up for the others.

    A client may take whatever is free. Once the limit is reached, a client that asks for no more
    than an equal share of it is still admitted, until the total is twice the limit.
    """

    def __init__(self, limits: Limits, name: str, what: str) -> None:
        self._limit: int = getattr(limits, name)
        self._refusal = f"The limit of {self._limit} {what} is reached ({name})"
        self._held: Counter[Hashable] = Counter()
        self._total = 0

    def acquire(self, client: Hashable, amount: int) -> Callable[[], None]:
        """Return the function that releases the amount, or raise `OverloadedError`."""
        share = self._limit // (len(self._held) + (client not in self._held))
        within_share = self._held[client] + amount <= share
        if self._total + amount > self._limit * (2 if within_share else 1):
            raise OverloadedError(self._refusal, limit=self._limit)
        self._add(client, amount)
        return partial(self._add, client, -amount)

    def _add(self, client: Hashable, amount: int) -> None:
        self._total += amount
        self._held[client] += amount
        if not self._held[client]:
            del self._held[client]


class AdmissionControl:
    """Checks a request against the limits, and counts it against them while it is open."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._choices = SharedLimit(limits, "max_queue", "choices in the queue")
        self._bytes = SharedLimit(limits, "max_queue_bytes", "bytes of requests in the queue")
        self._max_unanswered = max(_UNANSWERED_PER_STREAM * limits.max_streams_per_client, 1024)

    def check_unanswered(self, count: int) -> None:
        if count > (limit := self._max_unanswered):
            raise OverloadedError(f"This client has {limit} unanswered requests", limit=limit)

    def check_streams(self, open_streams: int) -> None:
        if open_streams >= (limit := self._limits.max_streams_per_client):
            message = f"The limit of {limit} open streams for this client is reached"
            raise OverloadedError(f"{message} (max_streams_per_client)", limit=limit)

    def check_sampling(self, sampling: Sampling, choices: int = 1) -> None:
        stops = sampling.stop_strings
        longest_stop = max(map(len, stops), default=0)
        for unit, param, value, setting in (
            ("choices", "n", choices, "max_n"),
            ("stop strings", "stop", len(stops), "max_stop_strings"),
            ("characters in a stop string", "stop", longest_stop, "max_stop_length"),
        ):
            if value > (limit := getattr(self._limits, setting)):
                message = f"`{param}` asks for {value} {unit}, and the limit is {limit} ({setting})"
                raise InvalidRequestError(message, param=param, limit=limit)

    def reserve_choices(
        self, client: Hashable, body: Body, open_streams: int
    ) -> Callable[[], None]:
        """Admit a generation, and return the function that releases its place in the queue."""
        self.check_sampling(body, body.choice_count)
        self.check_streams(open_streams)
        return self._choices.acquire(client, body.choice_count)

    def reserve_bytes(self, client: Hashable, size: int) -> Callable[[], None]:
        return self._bytes.acquire(client, size)
