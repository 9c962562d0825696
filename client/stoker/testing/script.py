"""The steps that a test writes, and the script that takes them one by one."""

import json
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeVar, get_args

from stoker_protocol.chunks import ChoiceDelta
from stoker_protocol.errors import StokerError, StreamNotFoundError, WorkerUnavailableError
from stoker_protocol.results import Progress


@dataclass(frozen=True)
class Reasoning:
    """Text that the model thinks, which arrives as `reasoning_content`."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A call to one of the request's tools. `arguments` as a string is sent as it is."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)

    def __post_init__(self) -> None:
        encode_arguments(self)  # Raises if they cannot be written as JSON.


def encode_arguments(call: ToolCall) -> str:
    given = call.arguments
    return given if isinstance(given, str) else json.dumps(dict(given), ensure_ascii=False)


@dataclass(frozen=True)
class Delay:
    """Holds up the next step. The worker goes on serving other requests."""

    seconds: float

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise ValueError(f"A delay is 0 seconds or more, not {self.seconds}")


@dataclass(frozen=True)
class ReportProgress:
    """Reports how far a download, a load or an answer's prefill has come, from 0 to 1."""

    progress: float

    def __post_init__(self) -> None:
        if not 0 <= self.progress <= 1:
            raise ValueError(f"Progress is from 0 to 1, not {self.progress}")


@dataclass(frozen=True)
class Crash:
    """The worker dies here, and a new one takes its place at once."""


Action = ReportProgress | Crash | StokerError
Step = Action | Delay | Event
"""A step of any script. An `Event` holds up the next step until it is set."""
AnswerStep = str | Reasoning | ToolCall | Step

T = TypeVar("T")
Work = Generator[Progress | None, None, T]
"""Handles one request. It yields progress to send, or None to wait, and returns the reply."""
Report = Callable[[float], Progress]


class ScriptedCrashError(Exception):
    """A script has reached a `Crash`."""


def check_steps(steps: Iterable[T], allowed: Any) -> list[T]:
    """Refuse a wrong step in the test's own thread, where the traceback points at it."""
    checked = list(steps)
    for step in checked:
        if not isinstance(step, allowed):
            names = ", ".join(each.__name__ for each in get_args(allowed))
            raise TypeError(f"{step!r} is not a step here. A step is an instance of: {names}")
        if isinstance(step, WorkerUnavailableError | StreamNotFoundError):
            raise ValueError(
                f"The client answers {type(step).__name__} by retrying, and never raises it. Use"
                " `Crash()` to lose the worker, or `close()` to leave the client without one."
            )
    return checked


def perform(action: Action, report: Report) -> Progress:
    if isinstance(action, ReportProgress):
        return report(action.progress)
    raise ScriptedCrashError if isinstance(action, Crash) else action


class Script:
    """Steps that each happen once, whichever request or worker reaches them."""

    def __init__(self, steps: Iterable[Step | ChoiceDelta]) -> None:
        self._steps = deque(steps)
        self._delay_end: float | None = None
        self._performed: list[Action] = []

    def peek(self) -> Action | ChoiceDelta | None:
        """Return the next step. Returns None at the end, and while a delay or an event holds it."""
        while self._steps:
            step = self._steps[0]
            if not isinstance(step, Delay | Event):
                return step
            if not self._has_passed(step):
                break
            self.advance()
        return None

    def advance(self) -> None:
        self._steps.popleft()
        self._delay_end = None

    def run(self, report: Report) -> Work[None]:
        """Run a download or a load. Every request that waits for it gets its progress and error."""
        yield report(0)
        seen = len(self._performed)
        while self._steps or seen < len(self._performed):
            if seen < len(self._performed):
                yield perform(self._performed[seen], report)
                seen += 1
            elif isinstance(action := self.peek(), Action):
                self._performed.append(action)
                self.advance()
            else:
                yield None
        yield report(1)

    def _has_passed(self, step: Delay | Event) -> bool:
        if isinstance(step, Event):
            return step.is_set()
        self._delay_end = self._delay_end or time.monotonic() + step.seconds
        return time.monotonic() >= self._delay_end
