"""Holds each generation to the worker's limits, before any work is done for it."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial

from stoker_engine.server.session import Session
from stoker_protocol.errors import InvalidRequestError, OverloadedError
from stoker_protocol.options import Sampling
from stoker_protocol.requests import Body
from stoker_protocol.settings import Limits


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

    def take(self, client: Hashable, amount: int) -> Callable[[], None]:
        """Returns what gives the amount back."""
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


class Admission:
    """Checks a request against the limits, and counts it for as long as it is open."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._choices = SharedLimit(limits, "max_queue", "choices in the queue")
        self._bytes = SharedLimit(limits, "max_queue_bytes", "bytes of requests in the queue")

    def check(self, sampling: Sampling, choices: int = 1) -> None:
        stops = sampling.stop_strings
        longest_stop = max(map(len, stops), default=0)
        for what, param, value, limit in (
            ("choices", "n", choices, "max_n"),
            ("stop strings", "stop", len(stops), "max_stop_strings"),
            ("characters in a stop string", "stop", longest_stop, "max_stop_length"),
        ):
            if value > (most := getattr(self._limits, limit)):
                message = f"`{param}` asks for {value} {what}, and the limit is {most} ({limit})"
                raise InvalidRequestError(message, param=param, limit=most)

    def admit(self, session: Session, body: Body, size: int) -> Callable[[], None]:
        """Take a place in the queue, and return what gives it back."""
        self.check(body, body.choice_count)
        if len(session.open_streams) >= (most := self._limits.max_streams_per_client):
            message = f"The limit of {most} open streams for this client is reached"
            raise OverloadedError(f"{message} (max_streams_per_client)", limit=most)
        with ExitStack() as taken:
            taken.callback(self._choices.take(session, body.choice_count))
            taken.callback(self._bytes.take(session, size))
            return taken.pop_all().close

    def admit_bytes(self, size: int, session: Session | None = None) -> Callable[[], None]:
        return self._bytes.take(session, size)
