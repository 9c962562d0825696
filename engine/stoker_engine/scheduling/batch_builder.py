"""Decides which of the running sequences' tokens go into the next step."""

from collections.abc import Callable

from stoker_engine.scheduling.sequence import BACKGROUND, Sequence, Slice, client_queue_positions

TokenBudget = Callable[[int, int], int]
"""How many prompt tokens a step may hold, given their depth and how many streams are in it."""

_STEPS_BEFORE_COURTESY = 3
_MOST_STREAMS_TO_DRAFT = 4  # A fuller batch has no idle arithmetic for guesses to use.
_TOKENS_WITH_DRAFTS = 16


class BatchBuilder:
    """Urgent and short work goes first. Each fourth step is for whoever that has left out."""

    def __init__(self) -> None:
        self._owed = 0

    def fill(
        self, running: list[Sequence], budget: TokenBudget, seats: int, rows: int
    ) -> list[Slice]:
        """`rows` is how many rows of logits the step may spend on scoring prompts."""
        courtesy = self._owed >= _STEPS_BEFORE_COURTESY
        foreground = [each for each in running if each.rank < BACKGROUND]
        ready = running if courtesy or not foreground else foreground
        streams = _seated([each for each in ready if each.pending == 1], seats)
        prompts = _shortest_first([each for each in ready if each.pending > 1], courtesy=courtesy)
        slices = _cut(prompts, budget(prompts[0].computed, len(streams)), rows) if prompts else []
        slices += map(_next_token, streams)
        self._owed = 0 if courtesy or len(slices) == len(running) else self._owed + 1
        return slices


def with_drafts(slices: list[Slice]) -> list[Slice]:
    """Add draft tokens to a step that holds only a few streams."""
    if len(slices) > _MOST_STREAMS_TO_DRAFT or any(each.sequence.pending > 1 for each in slices):
        return slices
    spare = _TOKENS_WITH_DRAFTS // len(slices) - 1
    return [each._replace(draft=_draft(each.sequence, spare)) for each in slices]


def _draft(sequence: Sequence, spare: int) -> list[int]:
    spare = min(spare, sequence.max_length - len(sequence.tokens) - 1)
    return (
        sequence.proposer.draft(sequence.tokens, spare) if sequence.proposer and spare > 0 else []
    )


def _cut(prompts: list[Sequence], budget: int, rows: int) -> list[Slice]:
    slices = []
    # A long prompt that filled the rest of this step would delay a short one's first token.
    whole_only = prompts[0].pending <= budget
    for sequence in prompts:
        assert sequence.slot
        room = min(budget, rows) if sequence.is_scoring else budget
        if room <= 0 or (whole_only and sequence.pending > budget):
            continue
        start, end = sequence.computed, sequence.end_of_slice(room)
        samples = end == len(sequence.tokens)
        scored = end - start - samples if sequence.is_scoring else 0
        tokens = sequence.tokens[start:end]
        slices.append(Slice(sequence, sequence.slot, tokens, end, samples, scored))
        budget, rows = budget - len(tokens), rows - scored
    return slices


def _seated(streams: list[Sequence], seats: int) -> list[Sequence]:
    """One client's many streams take turns, so that they do not slow every other client's."""
    if len(streams) <= seats or len({each.client for each in streams}) == 1:
        return streams
    place = client_queue_positions(sorted(streams, key=lambda each: each.served_at))
    in_turn = sorted(place, key=place.__getitem__)
    return [each for seat, each in enumerate(in_turn) if seat < seats or place[each] == 0]


def _shortest_first(prompts: list[Sequence], *, courtesy: bool) -> list[Sequence]:
    if not prompts:
        return []
    place = client_queue_positions(sorted(prompts, key=lambda each: each.pending))
    order = sorted(place, key=lambda each: (each.rank, place[each]))
    if courtesy:
        age = client_queue_positions(sorted(prompts, key=lambda each: each.arrival))
        neglected = min(age, key=lambda each: (age[each], each.served_at))
        order.sort(key=lambda each: each is not neglected)
    return order


def _next_token(sequence: Sequence) -> Slice:
    assert sequence.slot
    return Slice(sequence, sequence.slot, sequence.tokens[-1:], len(sequence.tokens), samples=True)
