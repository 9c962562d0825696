"""Decides how many draft tokens a step verifies: as many as give the most tokens per second."""

from collections import Counter
from itertools import accumulate

from stoker_engine.scheduling.proposer import NO_DRAFT, Draft
from stoker_engine.scheduling.sequence import Sequence, Slice

# The numbers of draft tokens that a step may hold. With few choices, each one's cost is soon known.
_DRAFT_COUNTS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47)
_MAX_DRAFT_LENGTH = 31
# Until it is measured, a draft token is taken to cost this share of a stream's part of a step.
_ASSUMED_TOKEN_COST = 0.15
_MIN_SPEEDUP = 1.05
_LEARNING_RATE = 0.3


class DraftCostModel:
    """How much longer a step takes with draft tokens than without, by its number of streams.

    Only consecutive steps are compared, so the depth of the streams and the machine's load cancel.
    """

    def __init__(self) -> None:
        self._slowdowns: dict[tuple[int, int], float] = {}
        self._last_step = (0, 0, 0.0)

    def record(self, streams: int, drafted: int, seconds: float) -> None:
        """Take the time of a step. One that holds a prompt is recorded with no streams."""
        last_streams, last_drafted, last_seconds = self._last_step
        self._last_step = (streams, drafted, seconds)
        if streams != last_streams or drafted == last_drafted:
            return
        (few, short), (many, long) = sorted([(drafted, seconds), (last_drafted, last_seconds)])
        # A draft token never costs more than a stream's token, whatever disturbed this step.
        measured = min(max(self.slowdown(streams, few) * long / short, 1), 1 + many / streams)
        known = self._slowdowns.get((streams, many), measured)
        self._slowdowns[streams, many] = known + _LEARNING_RATE * (measured - known)

    def slowdown(self, streams: int, drafted: int) -> float:
        assumed = 1 + _ASSUMED_TOKEN_COST * drafted / streams
        return self._slowdowns.get((streams, drafted), assumed)


def with_drafts(slices: list[Slice], costs: DraftCostModel, max_outputs: int) -> list[Slice]:
    """Add the likeliest draft tokens to a step that holds only streams, or return it as it is."""
    if any(len(each.tokens) > 1 or not each.samples for each in slices):
        return slices
    drafts = [_propose(each.sequence) for each in slices]
    ranked = [(chance, i) for i, draft in enumerate(drafts) for chance in draft.chances]
    if not ranked:
        return slices
    ranked.sort(reverse=True)
    streams = len(slices)
    expected = list(accumulate((chance for chance, _ in ranked), initial=streams))
    counts = (count for count in _DRAFT_COUNTS if count <= min(len(ranked), max_outputs - streams))
    rates = ((expected[count] / costs.slowdown(streams, count), count) for count in counts)
    rate, count = max(rates, default=(0, 0))
    if rate < _MIN_SPEEDUP * streams:
        return slices
    lengths = Counter(index for _, index in ranked[:count])
    return [each._replace(draft=drafts[i].tokens[: lengths[i]]) for i, each in enumerate(slices)]


def _propose(sequence: Sequence) -> Draft:
    limit = min(_MAX_DRAFT_LENGTH, sequence.max_length - len(sequence.tokens) - 1)
    if sequence.proposer and limit > 0:
        return sequence.proposer.propose(sequence.tokens, limit)
    return NO_DRAFT
