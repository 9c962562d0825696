"""When a drafter is used, and how far, on simulated devices with a simulated clock."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from stoker_engine.scheduling.drafting import DraftCostModel, Verification
from stoker_engine.scheduling.model_proposer import ModelProposer
from stoker_engine.scheduling.prefix_cache import Slot
from stoker_engine.scheduling.proposer import NO_DRAFT, SuffixProposer
from stoker_engine.scheduling.sequence import Sequence, Slice

STEP = 0.02
RIGHT, WRONG = np.float32([1.5, 0]), np.float32([0, 1.5])  # Every answer is all zeros.


@dataclass
class Device:
    """A model and its drafter. Their costs are in plain steps of one stream."""

    acceptance: float
    token_cost: float = 0.03
    pass_cost: float = 0.1
    reading_cost: float = 0.002
    now = longest_wait = 0.0
    tokens_read = 0
    max_streams, max_batch = 32, 512

    def __post_init__(self):
        self.known, self.dice = {}, random.Random(0)
        self.proposer, self.costs = ModelProposer(self, lambda: self.now), DraftCostModel()

    def warm_up(self):
        self.now += self.pass_cost * STEP

    def backlog(self, sequence):
        return len(sequence.tokens) - self.known.get(sequence, 0)

    def read(self, sequence, count):
        self.known[sequence] = self.known.get(sequence, 0) + count
        self.now += count * self.reading_cost * STEP
        self.tokens_read += count

    def begin(self, sequences):
        for each in sequences:
            self.read(each, self.backlog(each))
        return self.extend(sequences)

    def extend(self, sequences):
        self.warm_up()
        return {s: RIGHT if self.dice.random() < self.acceptance else WRONG for s in sequences}

    def settle(self):
        pass

    def release(self, sequence):
        pass

    def speedup(self, *, requests=10, prompt=50, answer=300, streams=1):
        began = self.now
        for _ in range(requests):
            running = [self._sequence(prompt, answer) for _ in range(streams)]
            self.costs.record(0, 0, 1)
            while running:
                self._step(running)
                for each in [each for each in running if len(each.tokens) == each.max_length]:
                    running.remove(each)
                    self.proposer.release(each)
        plain = requests * answer * STEP * (1 + self.token_cost * (streams - 1))
        return plain / (self.now - began)

    def _sequence(self, prompt, answer):
        sequence = Sequence([0] * prompt, "a", max_length=prompt + answer)
        sequence.proposer = SuffixProposer(prompt)
        sequence.sample_ahead = lambda logits, _: int(logits.argmax())
        return sequence

    def _step(self, running):
        began = self.now
        plain = [Slice(each, Slot(0, ""), [0], len(each.tokens), True) for each in running]
        slices = self.proposer.propose(Verification(plain, self.costs, 96), [NO_DRAFT] * len(plain))
        self.longest_wait = max(self.longest_wait, self.now - began)
        size = sum(each.size for each in slices)
        self.now += (seconds := STEP * (1 + self.token_cost * (size - 1)))
        self.costs.record(len(slices), size - len(slices), seconds * self.dice.uniform(0.9, 1.1))
        for part in slices:
            part.sequence.tokens += [0] * ([*part.draft, 1].index(1) + 1)


@pytest.mark.parametrize(
    ("acceptance", "token_cost", "streams"),
    [(0.9, 0.03, 1), (0.7, 0.03, 1), (0.5, 0.03, 1), (0.8, 0.25, 1), (0.8, 0.03, 8)],
)
def test_the_gain_is_near_that_of_the_best_fixed_draft_length(acceptance, token_cost, streams):
    device, plain = Device(acceptance, token_cost), 1 + token_cost * (streams - 1)
    best = max(
        sum(acceptance**n for n in range(length + 1))
        / (1 + length * (device.pass_cost + token_cost * streams) / plain)
        for length in range(16)
    )
    assert device.speedup(requests=4, streams=streams) > 0.85 * best


@pytest.mark.parametrize(
    "device",
    [
        Device(acceptance=0),
        Device(acceptance=0, reading_cost=0.06, pass_cost=0.2),
        Device(acceptance=0.3, token_cost=0.25, reading_cost=0.06, pass_cost=0.2),
        Device(acceptance=0.7, token_cost=1, reading_cost=0.06, pass_cost=0.2),
    ],
)
@pytest.mark.parametrize("prompt", [20, 300])
def test_drafts_that_do_not_pay_cost_almost_nothing(device, prompt):
    assert replace(device).speedup(requests=20, prompt=prompt) > 0.98


@pytest.mark.parametrize(
    ("device", "request_shape"),
    [
        (Device(0.9, pass_cost=0.8), {}),
        (Device(0.9, pass_cost=0.2, reading_cost=0.05), {"prompt": 8000}),
        (
            Device(0.9, pass_cost=0.2, reading_cost=0.05),
            {"prompt": 500, "answer": 8, "requests": 300},
        ),
    ],
)
def test_prompts_are_not_read_for_drafts_that_could_not_repay_that(device, request_shape):
    assert device.speedup(**request_shape) > 0.99
    assert device.tokens_read < 500


def test_a_long_catch_up_is_spread_over_steps():
    device = Device(0.9, pass_cost=0.05, reading_cost=0.01)
    assert device.speedup(requests=1, prompt=4000, answer=2000, streams=2) > 1.5
    assert device.tokens_read > 8000
    assert device.longest_wait < 0.2


def test_drafting_starts_again_when_the_text_becomes_easier():
    device = Device(acceptance=0)
    device.speedup()
    device.acceptance = 0.9
    assert device.speedup() > 1.8


@pytest.mark.parametrize("method", ["begin", "settle", "release"])
def test_a_drafter_that_raises_is_no_longer_used(method, monkeypatch):
    device, calls = Device(0.9), []
    monkeypatch.setattr(device, method, lambda *_: calls.append(method) or 1 / 0)
    device.speedup(requests=1)
    assert device.speedup(requests=2) == pytest.approx(1)
    assert calls == [method]
