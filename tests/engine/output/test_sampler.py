import numpy as np
import pytest

from stoker_engine.output.sampler import LogitBias, Sampler, top_candidates
from stoker_protocol.errors import InternalError
from stoker_protocol.options import Sampling

TOKENS = [3, 300, 301, 999]  # These fall in three of the sampler's blocks.
PROBABILITIES = np.array([0.5, 0.25, 0.15, 0.1])


def logits():
    row = np.full(1000, -40, np.float32)
    row[TOKENS] = np.log(PROBABILITIES)
    return row


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 3}, PROBABILITIES * [1, 1, 1, 0]),
        ({"top_p": 0.7}, PROBABILITIES * [1, 1, 0, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"min_p": 0.25}, PROBABILITIES * [1, 1, 1, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"top_k": 40, "top_p": 0.7}, PROBABILITIES * [1, 1, 0, 0]),
        ({"top_k": 40, "top_p": 1e-300}, [1, 0, 0, 0]),
        ({"top_k": 40, "min_p": 0.25}, PROBABILITIES * [1, 1, 1, 0]),
        ({"top_k": 40, "temperature": 2}, PROBABILITIES**0.5),
        ({"top_k": 500, "temperature": 2}, PROBABILITIES**0.5),
        ({"logit_bias": {999: np.log(5), 3: -100}}, PROBABILITIES * [0, 1, 1, 5]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    sampler, drawn = (
        Sampler(Sampling(**sampling), 7, 0, [], LogitBias(sampling.get("logit_bias", {}))),
        [],
    )
    for _ in range(4000):
        drawn.append(sampler.sample(logits()))
        sampler.accept(drawn[-1])
    expected = np.array(weights) / sum(weights)
    shares = np.bincount(drawn, minlength=1000)[TOKENS] / len(drawn)
    assert shares == pytest.approx(expected, abs=0.025)
    assert list(shares == 0) == list(expected == 0)


@pytest.mark.parametrize(
    ("sampling", "prompt", "generated", "best"),
    [
        ({"presence_penalty": 0.6}, [], [3, 3], 3),
        ({"presence_penalty": 0.8}, [], [3], 300),
        ({"frequency_penalty": 0.6}, [], [3, 3], 300),
        ({"frequency_penalty": 2}, [3], [], 3),
        ({"repetition_penalty": 2.1}, [3], [], 300),
        ({"repetition_penalty": 1.9}, [3], [3, 3], 3),
    ],
)
def test_each_penalty_applies_to_the_right_tokens(sampling, prompt, generated, best):
    sampler = Sampler(Sampling(temperature=0, **sampling), 0, 0, prompt, LogitBias({}))
    for token in generated:
        sampler.accept(token)
    assert sampler.sample(logits()) == best


@pytest.mark.parametrize("sampling", [{}, {"top_k": 2}, {"top_k": 40}, {"temperature": 0}])
@pytest.mark.parametrize("where", [slice(None), 500, 998])
def test_nan_logits_are_an_error(sampling, where):
    row = np.zeros(999, np.float32)
    row[where] = np.nan
    with pytest.raises(InternalError, match="not a number"):
        Sampler(Sampling(**sampling), 0, 0, [], LogitBias({})).sample(row)


@pytest.mark.parametrize("size", [30, 300, 20_001, 49_152])
def test_the_candidates_are_the_largest_logits_in_order(size):
    rng = np.random.default_rng(0)
    for _ in range(50):
        row = rng.permutation(size).astype(np.float32)
        row[-1] += rng.choice([0, size]) + 0.5
        expected = np.argsort(-row)[:40]
        assert top_candidates(row, 40) == (list(expected), list(row[expected]))


def test_a_masked_token_is_never_drawn_when_fewer_than_top_k_are_left():
    drawn = set()
    for seed in range(100):
        row = np.full(20_001, -np.inf, np.float32)
        row[[7, 20_000]] = 0
        drawn.add(Sampler(Sampling(top_k=40), seed, 0, [], LogitBias({})).sample(row))
    assert drawn == {7, 20_000}


def test_a_small_shift_of_the_logits_seldom_changes_the_draw():
    rng, same = np.random.default_rng(0), 0
    for seed in range(300):
        row = rng.normal(0, 1, 5000).astype(np.float32)
        shifted = row + rng.normal(0, 0.03, 5000).astype(np.float32)
        sampler = Sampler(Sampling(top_k=40), seed, 0, [], LogitBias({}))
        same += sampler.sample(row) == sampler.sample(shifted)
    assert same > 260
