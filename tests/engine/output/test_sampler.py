import numpy as np
import pytest

from stoker_engine.output.sampler import LogitBias, Sampler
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


@pytest.mark.parametrize("top_k", [0, 2])
def test_nan_logits_are_an_error(top_k):
    with pytest.raises(InternalError, match="not a number"):
        Sampler(Sampling(top_k=top_k), 0, 0, [], LogitBias({})).sample(
            np.full(999, np.nan, np.float32)
        )


def test_the_top_k_shortcut_draws_the_same_token_as_the_full_computation():
    rng = np.random.default_rng(0)
    for seed in range(200):
        row = rng.normal(0, 2, 20_001).astype(np.float32)
        masked = np.where(row >= np.sort(row)[-40], row, -np.inf)
        shortcut, whole = (
            Sampler(Sampling(top_k=k, top_p=0.9), seed, 0, [], LogitBias({})) for k in (40, 0)
        )
        assert shortcut.sample(row) == whole.sample(masked)
