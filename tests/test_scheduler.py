import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker_engine.scheduling.scheduler import Scheduler, Sequence


class Memory:
    """Holds its slots to llama.cpp's rules: shared cells, a fixed number, and no gaps."""

    def __init__(self, slots=12, cells=10_000, rewinds=True):
        self.slots, self.cells, self.rewinds = slots, cells, rewinds
        self.computed = 0
        self.held = [[] for _ in range(slots)]

    def shortest_prefix(self, slot, length):
        return 0 if self.rewinds else length

    def copy(self, source, target):
        assert not self.held[target]
        self.held[target] = list(self.held[source])

    def cut(self, slot, length):
        assert self.rewinds or length == 0
        del self.held[slot][length:]
        return True

    def step(self, scheduler, budget=16):
        """Run a step, and return the sequences that got a token from it."""
        slices = scheduler.plan(budget)
        assert slices
        for part in slices:
            cells = self.held[part.slot.id]
            cells += [[token] for token in part.tokens]
            assert [cell[0] for cell in cells] == part.sequence.tokens[: len(cells)]
            assert part.samples == (len(cells) == len(part.sequence.tokens))
        assert len({id(cell) for cells in self.held for cell in cells}) <= self.cells
        self.computed += sum(len(part.tokens) for part in slices)
        scheduler.commit(slices)
        sampled = [part.sequence for part in slices if part.samples]
        for sequence in sampled:
            sequence.tokens.append(len(sequence.tokens) % 3)
        return sampled


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=60),
    st.integers(1, 60),
    st.integers(0, 2),
    st.sampled_from(["interactive", "normal", "background"]),
)


@given(st.lists(requests, max_size=20), st.integers(4, 12), st.integers(120, 400), st.booleans())
def test_whatever_fits_alone_finishes_within_the_memory(wanted, slots, cells, rewinds):
    memory = Memory(slots, cells, rewinds)
    scheduler, left = Scheduler(memory), {}
    for _ in range(5000):
        if wanted:
            prompt, length, client, priority = wanted.pop()
            sequence = Sequence(prompt, client, priority, {len(prompt) // 2, len(prompt) - 1})
            left[sequence] = length
            scheduler.add(sequence)
        if not scheduler.busy:
            break
        for sequence in memory.step(scheduler):
            left[sequence] -= 1
            if not left[sequence]:
                scheduler.remove(sequence)
    assert not any(left.values())


def test_a_running_stream_gets_a_token_in_every_step_beside_a_long_prompt():
    scheduler = Scheduler(memory := Memory())
    scheduler.add(stream := Sequence([9], "a"))
    memory.step(scheduler)
    scheduler.add(Sequence([1] * 500, "b"))
    assert all(memory.step(scheduler) == [stream] for _ in range(20))


def test_a_short_prompt_overtakes_a_long_one():
    scheduler = Scheduler(memory := Memory())
    scheduler.add(Sequence([1] * 500, "a"))
    memory.step(scheduler)
    scheduler.add(short := Sequence([2] * 10, "b"))
    assert memory.step(scheduler) == [short]


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_prefix_in_flight_is_computed_once(rewinds):
    scheduler = Scheduler(memory := Memory(rewinds=rewinds))
    waiting = {Sequence([1] * 300 + [10 + i] * 5, i) for i in range(6)}
    for sequence in waiting:
        scheduler.add(sequence)
    while waiting:
        for sequence in memory.step(scheduler):
            waiting.remove(sequence)
            scheduler.remove(sequence)
    assert memory.computed == 300 + 6 * 5


def test_a_flood_from_one_client_leaves_room_for_another():
    scheduler = Scheduler(memory := Memory())
    for i in range(50):
        scheduler.add(Sequence([i], "flood"))
    memory.step(scheduler)
    scheduler.add(newcomer := Sequence([99], "other"))
    assert newcomer in memory.step(scheduler)
