"""Decides which of the running sequences' tokens go into the next step.

A stream is a sequence that has one new token to decode, and a prompt is one that has several.
"""

from collections.abc import Callable

from stoker_engine.scheduling.sequence import BACKGROUND, Sequence, Slice, client_queue_positions

TokenBudget = Callable[[int, int], int]
"""How many prompt tokens a step may hold, given their depth and the streams' tokens in it."""

_MAX_SKIPPING_STEPS = 3


class BatchBuilder:
    """Builds each batch by priority, and within a priority puts the shortest prompt first.

    Every fourth step goes to the sequences that this order skipped, so that none starves.
    """

    def __init__(self) -> None:
        self._skipping_steps = 0
        """How many steps in a row have left out a running sequence."""

    def build(
        self, running: list[Sequence], budget: TokenBudget, max_streams: int, rows: int
    ) -> list[Slice]:
        """`rows` is how many rows of logits the step may spend on scoring prompts."""
        serve_skipped = self._skipping_steps >= _MAX_SKIPPING_STEPS
        foreground = [each for each in running if each.rank < BACKGROUND]
        ready = running if serve_skipped or not foreground else foreground
        streams = _select_streams([each for each in ready if each.is_stream], max_streams)
        slices = []
        if len(streams) < len(ready) and (prompts := [s for s in ready if not s.is_stream]):
            prompts = _order_prompts(prompts, serve_skipped=serve_skipped)
            room = budget(prompts[0].computed, sum(each.pending for each in streams))
            slices = _slice_prompts(prompts, room, rows)
        slices += map(_next_token, streams)
        skipped = not serve_skipped and len(slices) < len(running)
        self._skipping_steps = self._skipping_steps + 1 if skipped else 0
        return slices


def _slice_prompts(prompts: list[Sequence], budget: int, rows: int) -> list[Slice]:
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


def _select_streams(streams: list[Sequence], max_streams: int) -> list[Sequence]:
    """Past `max_streams`, each client's streams take turns, but every client keeps at least one."""
    if len(streams) <= max_streams or len({each.client for each in streams}) == 1:
        return streams
    position = client_queue_positions(sorted(streams, key=lambda each: each.last_step))
    order = sorted(position, key=position.__getitem__)
    return [each for index, each in enumerate(order) if index < max_streams or position[each] == 0]


def _order_prompts(prompts: list[Sequence], *, serve_skipped: bool) -> list[Sequence]:
    by_length = client_queue_positions(sorted(prompts, key=lambda each: each.pending))
    order = sorted(by_length, key=lambda each: (each.rank, by_length[each]))
    if serve_skipped:
        by_age = client_queue_positions(sorted(prompts, key=lambda each: each.arrival))
        longest_waiting = min(by_age, key=lambda each: (by_age[each], each.last_step))
        order.sort(key=lambda each: each is not longest_waiting)
    return order


def _next_token(sequence: Sequence) -> Slice:
    assert sequence.slot
    tokens = sequence.tokens[len(sequence.slot.tokens) :]
    return Slice(sequence, sequence.slot, tokens, len(sequence.tokens), samples=True)
