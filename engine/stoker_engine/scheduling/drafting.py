"""Decides how many draft tokens a step verifies: as many as give the most tokens per second."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise

from stoker_engine.scheduling.proposer import NO_DRAFT, Draft
from stoker_engine.scheduling.sequence import Sequence, Slice

MIN_SPEEDUP = 1.05
# Until it is measured, an extra token is taken to cost this share of a stream's part of a step.
ASSUMED_TOKEN_COST = 0.15

# The numbers of extra tokens that a step may hold. With few choices, each one's cost is soon known.
# With one stream's own token, they fill the kernels' tiles of 4, 8, 16 and 64 tokens.
_EXTRA_COUNTS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 63)
_MAX_DRAFT_LENGTH = 63
_LEARNING_RATE, _MEASURING_ERROR = 0.2, 0.1
# A cost that was measured too high is never measured again, since nothing is then drafted. So the
# costs are forgotten after this many steps without a draft.
_STEPS_TO_FORGET = 4096


@dataclass(slots=True)
class _Average:
    """The mean of the first few measurements, and then a moving average."""

    value: float = 0.0
    count: int = 0

    def add(self, measured: float) -> None:
        self.count += 1
        self.value += (measured - self.value) * max(1 / self.count, _LEARNING_RATE)


class DraftCostModel:
    """How much longer a step takes with extra tokens than without, by its number of streams.

    The extra tokens are those beyond one for each stream: drafts, and tokens that were rolled back.
    Only consecutive steps are compared, so the depth of the streams and the machine's load cancel.
    """

    def __init__(self, *, recurrent: bool = False) -> None:
        self.recurrent = recurrent
        self._plain_seconds: defaultdict[int, _Average] = defaultdict(_Average)
        self._slowdowns: defaultdict[int, dict[int, _Average]] = defaultdict(dict)
        """By the number of streams, and then by the number of extra tokens."""
        self._last_step = (0, 0, 0.0)
        self._plain_steps = 0

    def record(self, streams: int, extra: int, seconds: float) -> None:
        """Take the time of a step. One that holds a prompt is recorded with no streams."""
        last_streams, last_extra, last_seconds = self._last_step
        self._last_step = (streams, extra, seconds)
        self._plain_steps = 0 if extra else self._plain_steps + 1
        if self._plain_steps == _STEPS_TO_FORGET:
            self._slowdowns.clear()
        if streams == last_streams and extra != last_extra:
            self._compare(streams, {extra: seconds, last_extra: last_seconds})
        self._plain_seconds[streams].add(seconds / self.slowdown(streams, extra))

    def plain_seconds(self, streams: int) -> float:
        """How long a step without extra tokens takes, or 0 if that is not yet known."""
        return self._plain_seconds[streams].value

    def slowdown(self, streams: int, extra: int) -> float:
        known = self._slowdowns[streams]
        if extra in known:
            return known[extra].value
        token_cost = ASSUMED_TOKEN_COST / streams if extra else 0
        if costs := [(cost.value - 1) / fewer for fewer, cost in known.items() if fewer < extra]:
            # A larger batch costs no more for each token. It is taken to gain as much again from
            # batching as the best smaller one did, which on some devices is nothing.
            least = min(costs)
            token_cost = min(max(token_cost, least * least * streams), least)
        return 1 + token_cost * extra

    def hoped_slowdown(self, streams: int, extra: int) -> float:
        """A cost that rests on few measurements is understated, so that it is measured again."""
        known = self._slowdowns[streams].get(extra)
        margin = _MEASURING_ERROR / known.count if known else 0
        return max(self.slowdown(streams, extra) * (1 - margin), 1)

    def _compare(self, streams: int, seconds: dict[int, float]) -> None:
        """Of two steps, the one whose cost is better known gives the cost of the other."""
        known = self._slowdowns[streams]
        extra, reference = sorted(
            seconds, key=lambda each: (not each, known.get(each, _Average()).count)
        )
        measured = self.slowdown(streams, reference) * seconds[extra] / seconds[reference]
        # An extra token costs no more than a stream's token, whatever disturbed this step. But with
        # recurrent state, llama.cpp computes streams of unequal lengths in several passes.
        most = 1 + extra / (1 if self.recurrent else streams)
        known.setdefault(extra, _Average()).add(min(max(measured, 1), most))


class Verification:
    """Weighs the drafts for one step, which holds only streams."""

    def __init__(self, slices: list[Slice], costs: DraftCostModel, max_outputs: int) -> None:
        self.slices, self._costs = slices, costs
        self.plain_seconds = costs.plain_seconds(len(slices))
        self._max_drafted = max_outputs - len(slices)

    def rate(self, chances: list[list[float]], overhead: float = 0) -> float:
        """The tokens for each plain step's time, if each stream's draft has these chances.

        `overhead` is the time that drafting takes, in plain steps.
        """
        return self._choose(chances, overhead)[0]

    def with_drafts(self, drafts: list[Draft], overhead: float = 0) -> list[Slice]:
        """Return the slices with the draft tokens that are worth verifying, or else as they are."""
        _, chosen = self._choose([each.chances for each in drafts], overhead)
        if not chosen:
            return self.slices
        lengths = Counter(chosen)
        return [
            each._replace(draft=drafts[index].tokens[: lengths[index]])
            for index, each in enumerate(self.slices)
        ]

    def _choose(self, chances: list[list[float]], overhead: float) -> tuple[float, list[int]]:
        """Return the best rate, and for each token that it verifies the index of its stream."""
        streams, costs = len(self.slices), self._costs
        rolled_back = sum(len(each.tokens) for each in self.slices) - streams
        without = streams / (costs.slowdown(streams, rolled_back) + overhead)
        ranked = sorted(
            (-chance, depth, index, before - chance)
            for index, each in enumerate(chances)
            for depth, (before, chance) in enumerate(pairwise([1.0, *each]))
        )[: self._max_drafted]
        if not ranked:
            return without, []
        expected = [*accumulate((-each[0] for each in ranked), initial=float(streams))]
        # With recurrent state, a rejected token makes the next step decode all before it again.
        repeats = (
            rejected * (len(self.slices[index].tokens) + depth) * costs.recurrent
            for _, depth, index, rejected in ranked
        )
        repeated = [*accumulate(repeats, initial=0.0)]
        best = (0.0, 0)
        for extra in _EXTRA_COUNTS:
            if 0 < (count := extra - rolled_back) <= len(ranked):
                verifying = costs.hoped_slowdown(streams, extra) - 1
                verifying *= 1 + repeated[count] / extra
                best = max(best, (expected[count] / (1 + verifying + overhead), count))
        rate, count = best if best[0] >= MIN_SPEEDUP * without else (without, 0)
        return rate, [each[2] for each in ranked[:count]]


def room_for_draft(sequence: Sequence) -> int:
    """How many draft tokens a sequence may have in this step."""
    return sequence.max_length - len(sequence.tokens) - 1 if sequence.proposer else 0


def suffix_draft(sequence: Sequence) -> Draft:
    limit = min(_MAX_DRAFT_LENGTH, room_for_draft(sequence))
    if sequence.proposer and limit > 0:
        return sequence.proposer.propose(sequence.tokens, limit)
    return NO_DRAFT
