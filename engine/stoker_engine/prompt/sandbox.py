"""A Jinja sandbox that also limits the work and the memory of one rendering.

A thread cannot be stopped from outside, so a template that loops or grows without end has to stop
itself. The limits are counts and not times, so that a replay has the same outcome.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from stoker_protocol.errors import RequestTooLargeError

_SEQUENCES = (str, list, tuple)
_ITEMS_PER_STEP = 100
_MAX_NUMBER_BITS = 10_000


class RenderLimits(NamedTuple):
    """The limits on one rendering, and what to tell a caller who reaches one."""

    steps: int
    """Counts lookups, calls and loop iterations."""
    length: int
    """Applies to the output, and to each text or list that the template builds."""
    advice: str = "Send fewer messages."
    param: str = "messages"


CHAT_LIMITS = RenderLimits(steps=5_000_000, length=2**27)
"""These are generous, because many templates take time that is quadratic in a chat's length."""


class _Budget(threading.local):
    """What the rendering on this thread may still use."""

    limits = CHAT_LIMITS
    steps_left = 0

    def spend(self, steps: int = 1) -> None:
        self.steps_left = left = self.steps_left - steps
        if left < 0:
            raise self.error(self.limits.steps, "steps")

    def check_length(self, length: int) -> None:
        if length > self.limits.length:
            raise self.error(self.limits.length, "characters")

    def error(self, limit: int, unit: str) -> RequestTooLargeError:
        message = f"The chat template needs more than the limit of {limit} {unit} for this chat."
        return RequestTooLargeError(
            f"{message} {self.limits.advice}", param=self.limits.param, limit=limit
        )


_BUDGET = _Budget()


# Jinja evaluates a filter of a constant while it compiles, unless the filter takes the context.
@pass_context
def _count_iterations(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _BUDGET.spend()
        yield item


@pass_context
def _limit_length(_: Context, value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        _BUDGET.check_length(len(value))
    elif isinstance(value, int) and value.bit_length() > _MAX_NUMBER_BITS:
        raise OverflowError("a number is too large")
    return value


class LimitedSandbox(SandboxedEnvironment):
    """Raises `RequestTooLargeError` when a rendering reaches one of its `RenderLimits`."""

    intercepted_binops = frozenset({"*", "**"})

    def compile_with_limits(self, source: str) -> Template:
        """Compile a template, with a check added to each of its loops and assignments."""
        self.filters |= {"_count_iterations": _count_iterations, "_limit_length": _limit_length}
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = self._filtered(loop.iter, "_count_iterations")
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = self._filtered(assignment.node, "_limit_length")
        return self.from_string(tree)

    def _filtered(self, node: nodes.Node, name: str) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=self)

    def begin_rendering(self, limits: RenderLimits) -> None:
        _BUDGET.limits, _BUDGET.steps_left = limits, limits.steps

    def getattr(self, obj: Any, attribute: str) -> Any:
        _BUDGET.spend()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _BUDGET.spend()
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _BUDGET.spend()
        for value in (*args, *kwargs.values()):
            _limit_length(context, value)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Check a repetition or a power beforehand, because one can exhaust the memory."""
        for items, times in ((left, right), (right, left)):
            if isinstance(items, _SEQUENCES) and isinstance(times, int):
                _BUDGET.check_length(length := len(items) * max(times, 0))
                _BUDGET.spend(length // _ITEMS_PER_STEP)
        is_integer_power = operator == "**" and isinstance(left, int) and isinstance(right, int)
        if is_integer_power and left.bit_length() * right > _MAX_NUMBER_BITS:
            raise OverflowError("a number is too large")
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        """Join the output of a template, a macro or a block."""
        kept, length = [], 0
        for piece in pieces:
            _BUDGET.check_length(length := length + len(piece))
            kept.append(piece)
        return "".join(kept)
