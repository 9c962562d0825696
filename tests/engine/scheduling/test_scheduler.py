import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker_engine.scheduling.cost_model import StepCostModel
from stoker_engine.scheduling.drafting import DraftCostModel
from stoker_engine.scheduling.proposer import SuffixProposer
from stoker_engine.scheduling.scheduler import Scheduler
from stoker_engine.scheduling.sequence import BACKGROUND, Sequence


class FakeKVCache:
    """Checks llama.cpp's rules: a fixed number of cells, which copies share, and no gaps."""

    def __init__(self, slots=12, cells=10_000, can_truncate=True):
        self.slots, self.cells, self.can_truncate = slots, cells, can_truncate
        self.computed, self.max_outputs, self.can_roll_back = 0, 32, can_truncate
        self.held = [[] for _ in range(slots)]

    def shortest_prefix(self, slot, length):
        return 0 if self.can_truncate else length

    def copy(self, source, target, position):
        assert not self.held[target]
        self.held[target] = list(self.held[source])
        return position is None or self.truncate(target, position)

    def truncate(self, slot, length):
        assert self.can_truncate or length == 0
        del self.held[slot][length:]
        return True

    def step(self, scheduler, max_streams=16):
        """Run a step, and return a sequence for each token that it got."""
        slices = scheduler.add_drafts(scheduler.plan(lambda *_: 16, max_streams), DraftCostModel())
        assert slices
        for part in slices:
            cells = self.held[part.slot.id]
            cells += [[token] for token in part.tokens]
            assert [cell[0] for cell in cells] == part.sequence.tokens[: len(cells)]
            assert part.samples == (len(cells) == len(part.sequence.tokens))
            cells += [[token] for token in part.draft]
            self.computed += part.size
        assert len({id(cell) for cells in self.held for cell in cells}) <= self.cells
        scheduler.commit(slices)
        sampled = []
        for part in slices:
            tokens, before = part.sequence.tokens, len(sampled)
            for drafted in [*part.draft, None] if part.samples else []:
                tokens.append(len(tokens) % 3 if len(tokens) % 29 else 7)
                sampled.append(part.sequence)
                if tokens[-1] != drafted:
                    break
            if part.draft:
                scheduler.accept_draft(part, len(sampled) - before - 1)
        return sampled


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=60),
    st.integers(1, 60),
    st.integers(0, 2),
    st.integers(0, BACKGROUND),
)


@given(st.lists(requests, max_size=20), st.integers(4, 12), st.integers(120, 400), st.booleans())
def test_every_sequence_that_fits_alone_finishes_within_the_kv_cache(
    arrivals, slots, cells, can_truncate
):
    kv = FakeKVCache(slots, cells, can_truncate)
    scheduler, left = Scheduler(kv), {}
    for _ in range(5000):
        if arrivals:
            prompt, length, client, priority = arrivals.pop()
            sequence = Sequence(
                prompt,
                client,
                priority,
                () if can_truncate else {len(prompt) // 2, len(prompt) - 1},
            )
            sequence.max_length = len(prompt) + length
            sequence.proposer = SuffixProposer(len(prompt))
            left[sequence] = length
            scheduler.add(sequence)
        if not scheduler.busy:
            break
        for sequence in kv.step(scheduler):
            left[sequence] -= 1
            if not left[sequence]:
                scheduler.remove(sequence)
    assert not any(left.values())


def test_a_running_stream_gets_a_token_in_every_step_beside_a_long_prompt():
    scheduler = Scheduler(kv := FakeKVCache())
    scheduler.add(stream := Sequence([9], "a"))
    kv.step(scheduler)
    scheduler.add(Sequence([1] * 500, "b"))
    assert all(kv.step(scheduler) == [stream] for _ in range(20))


def test_a_short_prompt_overtakes_a_long_one():
    scheduler = Scheduler(kv := FakeKVCache())
    scheduler.add(Sequence([1] * 500, "a"))
    kv.step(scheduler)
    scheduler.add(short := Sequence([2] * 10, "b"))
    assert kv.step(scheduler) == [short]


@pytest.mark.parametrize("can_truncate", [True, False])
def test_a_prefix_in_flight_is_computed_once(can_truncate):
    scheduler = Scheduler(kv := FakeKVCache(can_truncate=can_truncate))
    waiting = {Sequence([1] * 300 + [10 + i] * 5, i) for i in range(6)}
    for sequence in waiting:
        scheduler.add(sequence)
    while waiting:
        for sequence in kv.step(scheduler):
            waiting.remove(sequence)
            scheduler.remove(sequence)
    assert kv.computed == 300 + 6 * 5


def test_a_flood_from_one_client_leaves_room_for_another():
    scheduler = Scheduler(kv := FakeKVCache())
    for i in range(50):
        scheduler.add(Sequence([i], "flood"))
    kv.step(scheduler)
    scheduler.add(newcomer := Sequence([99], "other"))
    assert newcomer in kv.step(scheduler)


def test_a_long_prompt_is_not_starved_by_short_ones():
    scheduler = Scheduler(kv := FakeKVCache())
    scheduler.add(long := Sequence([1] * 160, "a"))
    for i in range(90):
        scheduler.add(short := Sequence([100 + i] * 12, "b"))
        if long in (sampled := kv.step(scheduler)):
            return
        for each in sampled:
            scheduler.remove(each)
    pytest.fail(f"{long.pending} tokens are left, after {short.arrival - long.arrival} prompts")


def test_background_work_yields_three_steps_in_four():
    scheduler = Scheduler(kv := FakeKVCache())
    scheduler.add(background := Sequence([1], "a", BACKGROUND))
    scheduler.add(normal := Sequence([2], "a"))
    sampled = [each for _ in range(40) for each in kv.step(scheduler)]
    assert (sampled.count(normal), sampled.count(background)) == (40, 10)


def test_background_work_gets_in_even_when_every_slot_is_always_taken():
    scheduler = Scheduler(kv := FakeKVCache(slots=3, cells=10**6))
    for i in range(2):
        scheduler.add(Sequence([i], "a"))
    scheduler.add(background := Sequence([9], "b", BACKGROUND))
    assert any(background in kv.step(scheduler) for _ in range(1100))


def test_one_clients_many_streams_take_turns_beside_anothers():
    scheduler = Scheduler(kv := FakeKVCache(slots=96))
    for sequence in (flood := [Sequence([i], "flood") for i in range(30)]):
        scheduler.add(sequence)
    assert len(kv.step(scheduler, max_streams=4)) == 30
    scheduler.add(other := Sequence([99], "other"))
    sampled = [each for _ in range(20) for each in kv.step(scheduler, max_streams=4)]
    assert (sampled.count(other), {sampled.count(each) for each in flood}) == (20, {2})


def test_the_least_recently_used_prefix_is_evicted():
    scheduler = Scheduler(kv := FakeKVCache(cells=250))

    def reused(token):
        scheduler.add(sequence := Sequence([token] * 100, "a"))
        while not kv.step(scheduler):
            pass
        scheduler.remove(sequence)
        return sequence.cached_tokens

    assert [reused(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 99, 0, 99, 0]


@pytest.mark.parametrize(("per_token", "tokens"), [(0.05, 8), (0.004, 30), (0.0002, 576)])
def test_a_slice_is_sized_by_the_devices_speed(per_token, tokens):
    cost_model = StepCostModel(0.02)
    for _ in range(8):
        size = cost_model.tokens_in(0.121, 0)
        cost_model.record(size, 0, size * per_token)
    assert cost_model.tokens_in(0.121, 0) == tokens
    assert cost_model.tokens_in(0.121, 4000) <= max(tokens / 4, 8)


@pytest.mark.parametrize(("fixed", "speedup"), [(0.3, 8), (1.0, 10), (0.0, 0.99)])
def test_prefill_steps_grow_until_they_amortize_a_fixed_cost(fixed, speedup):
    """A simulated split model: from 32 tokens on, a batch first copies weights to the GPU."""

    def prefill_seconds(cost_model):
        depth, total = 0, 0.0
        while depth < 16000:
            size = cost_model.tokens_in(0.25, depth, overrun=4)
            size = min(max(size, cost_model.tokens_to_amortize(depth, 4)), 2048)
            seconds = fixed + size * 0.0004 if size >= 32 else size * 0.015
            cost_model.record(size, depth, seconds)
            depth, total = depth + size, total + seconds
        return total

    best = 16000 / 2048 * fixed + 16000 * 0.0004
    learned = prefill_seconds(StepCostModel(0.05, expect_fixed_cost=True))
    assert learned < 1.25 * best
    assert prefill_seconds(StepCostModel(0.05)) > speedup * learned


def test_a_fixed_cost_is_found_after_a_disturbed_step_and_holds_at_any_depth():
    cost_model = StepCostModel(0.05, expect_fixed_cost=True)
    for disturbance in (0, 2.0, 0):
        size = cost_model.tokens_to_amortize(0, 4)
        cost_model.record(size, 0, 0.3 + size * 0.0004 + disturbance)
    assert cost_model.tokens_to_amortize(0, 4) > 256
    assert cost_model.tokens_to_amortize(500_000, 1) == 64


class CountedTokens(list):
    """Counts how often its whole length is compared with another list."""

    scans = 0

    def __iter__(self):
        CountedTokens.scans += 1
        return super().__iter__()


def test_choices_that_wait_for_one_prompt_are_not_compared_again_in_each_step():
    scheduler, CountedTokens.scans = Scheduler(kv := FakeKVCache(slots=96)), 0
    for _ in range(50):
        scheduler.add(Sequence(CountedTokens([1] * 1600), "a"))
    for _ in range(90):
        kv.step(scheduler)
    assert CountedTokens.scans < 4 * 50
