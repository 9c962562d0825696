"""Holds each generation to the worker's limits, before any work is done for it."""

from collections.abc import Callable

from stoker_engine.server.session import Session
from stoker_protocol.errors import InvalidRequestError, OverloadedError
from stoker_protocol.options import Sampling
from stoker_protocol.requests import Body
from stoker_protocol.settings import Limits


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._choices = 0
        self._bytes = 0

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
        choices, streams = body.choice_count, len(session.open_streams)
        self.check(body, choices)
        self._check_room("open streams for this client", streams + 1, "max_streams_per_client")
        self._check_room("choices in the queue", self._choices + choices, "max_queue")
        return self.admit_bytes(size, choices)

    def admit_bytes(self, size: int, choices: int = 0) -> Callable[[], None]:
        self._check_room("bytes of requests in the queue", self._bytes + size, "max_queue_bytes")
        self._take(choices, size)
        return lambda: self._take(-choices, -size)

    def _check_room(self, what: str, value: int, limit: str) -> None:
        if value > (most := getattr(self._limits, limit)):
            raise OverloadedError(f"The limit of {most} {what} is reached ({limit})", limit=most)

    def _take(self, choices: int, size: int) -> None:
        self._choices += choices
        self._bytes += size
