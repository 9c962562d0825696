"""Samples tokens. The random draw depends only on the seed, the choice and the position.

The draw uses the Gumbel-max trick: each token's weight is divided by its own exponential noise, and
the largest result wins. That is exact. Unlike a draw from the cumulative distribution, it rarely
changes when the logits shift slightly, as they do with a batch's shape.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.errors import InternalError
from stoker_protocol.options import Sampling

Floats = NDArray[np.float32]
Tokens = NDArray[np.intp]

_BLOCK = 256
_MAX_SPARSE_BIAS = 2048  # Above this, adding a dense row is faster than indexing.
_GREEDY_BELOW = 1e-5
_MAX_FACTOR = 1e30  # Larger factors overflow float32, and this one has the same effect.
_MAX_CANDIDATES = 256  # With a larger top_k, the draw works on the whole row in numpy.
_GROUP = 64
_UINT64 = 2**64 - 1


class Candidates(NamedTuple):
    """The most likely tokens of one row of logits, in descending order."""

    tokens: list[int]
    logits: list[float]


def top_candidates(logits: Floats, count: int) -> Candidates:
    """Find the `count` largest logits in one pass over the row. NaN counts as the largest."""
    if (groups := len(logits) // _GROUP) > count:
        # The largest logits are all in the groups that have the largest maxima. A group is a column
        # here, because numpy takes the maximum of whole rows many times faster than along them.
        maxima = logits[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0)
        columns = maxima.argpartition(-count)[-count:]
        row_starts, remainder = _group_layout(len(logits))
        tokens = np.concatenate([(row_starts + columns).ravel(), remainder])
        # The maxima are `count` logits, so nothing below the least of them can be among the best.
        tokens = tokens[~(logits.take(tokens) < maxima[columns[0]])]
    else:
        tokens = np.arange(len(logits))
    tokens = tokens[logits.take(tokens).argsort()[: -count - 1 : -1]]
    return Candidates(tokens.tolist(), logits.take(tokens).tolist())


@cache
def _group_layout(size: int) -> tuple[Tokens, Tokens]:
    """The first token of each row of the groups, and the tokens that are in no group."""
    groups = size // _GROUP
    return np.arange(_GROUP)[:, np.newaxis] * groups, np.arange(groups * _GROUP, size)


class LogitBias:
    """The values that are added to the logits at each step. A generation's choices share them."""

    def __init__(self, logit_bias: Mapping[int, float], banned: Iterable[int] = ()) -> None:
        bias = {**logit_bias, **dict.fromkeys(banned, -np.inf)}
        tokens, values = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        self._indexes: Tokens | slice = tokens
        self._values = values
        if len(bias) > _MAX_SPARSE_BIAS:
            self._values = np.zeros(tokens.max() + 1, np.float32)
            self._values[tokens], self._indexes = values, slice(len(self._values))

    def add_to(self, logits: Floats) -> None:
        if len(self._values):
            logits[self._indexes] += self._values


class _TokenCounts:
    """How often each token was generated, kept in arrays that the penalties use directly."""

    def __init__(self) -> None:
        self._columns: dict[int, int] = {}
        self._table = np.zeros((2, _BLOCK), np.intp)

    def add(self, token: int) -> None:
        at = self._columns.setdefault(token, len(self._columns))
        if at == self._table.shape[1]:
            self._table = np.hstack([self._table, np.zeros_like(self._table)])
        self._table[0, at] = token
        self._table[1, at] += 1

    @property
    def tokens_and_counts(self) -> Tokens:
        return self._table[:, : len(self._columns)]


class Sampler:
    """Applies one choice's penalties, bias, temperature and filters, and draws a token."""

    def __init__(
        self, sampling: Sampling, seed: int, choice: int, prompt: list[int], bias: LogitBias
    ) -> None:
        self._sampling = sampling
        self._temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._seed, self._choice = seed, choice
        self._bias = bias
        self._repetition = min(max(sampling.repetition_penalty or 1, 1 / _MAX_FACTOR), _MAX_FACTOR)
        in_prompt = np.fromiter(set(prompt) if self._repetition != 1 else (), np.intp)
        self._in_prompt = in_prompt[in_prompt >= 0]
        penalised = sampling.frequency_penalty or sampling.presence_penalty or self._repetition != 1
        self._counts = _TokenCounts() if penalised else None
        self._position = 0

    def accept(self, token: int) -> None:
        if self._counts:
            self._counts.add(token)
        self._position += 1

    def sample(self, logits: Floats, attempt: int = 0) -> int:
        """Pick the next token, overwriting `logits`. Each `attempt` uses different random noise."""
        if self._counts:
            self._penalise(logits, *self._counts.tokens_and_counts)
        self._bias.add_to(logits)
        if self._temperature < _GREEDY_BELOW:
            _check_finite(logits[best := int(logits.argmax())])
            return best
        if 0 < (top_k := self._sampling.top_k or 0) <= _MAX_CANDIDATES:
            return self._draw_from(top_candidates(logits, top_k), attempt)
        logits -= _check_finite(logits.max())
        if self._temperature != 1:
            logits /= min(self._temperature, _MAX_FACTOR)
        weights = np.exp(logits, out=logits)
        if cutoff := self._cutoff(weights):
            weights *= weights >= cutoff
        return self._draw_by_blocks(weights, attempt)

    def sample_ahead(self, logits: Floats, ahead: int) -> int:
        """Sample a drafter's logits with a later position's noise, so that both often agree."""
        self._position += ahead
        try:
            return self.sample(logits)
        finally:
            self._position -= ahead

    def _penalise(self, logits: Floats, generated: Tokens, counts: Tokens) -> None:
        frequency = self._sampling.frequency_penalty or 0
        presence = self._sampling.presence_penalty or 0
        if self._repetition != 1:
            seen = np.concatenate([self._in_prompt, generated])
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / self._repetition, old * self._repetition)
        logits[generated] -= counts.astype(np.float32) * frequency + presence

    def _cutoff(self, weights: Floats) -> float:
        """Return the smallest weight that passes top_k, top_p and min_p. Weights peak at 1."""
        top_k, top_p = self._sampling.top_k or 0, self._sampling.top_p or 1
        cutoff = 0.0
        if 0 < top_k < len(weights):
            weights = np.partition(weights, -top_k)[-top_k:]
            cutoff = float(weights[0])
        if top_p < 1:
            total = float(weights.sum())
            # The weights below this bound sum to less than the mass that top_p excludes. So none of
            # them is in the nucleus, and they need no sorting.
            bound = min((1 - top_p) * total / len(weights), 1)
            ranked = np.sort(weights[weights >= bound])[::-1]
            last = np.searchsorted(ranked.cumsum(dtype=np.float64), top_p * total)
            cutoff = float(ranked[min(int(last), len(ranked) - 1)])
        return max(cutoff, self._sampling.min_p or 0)

    def _draw_from(self, candidates: Candidates, attempt: int) -> int:
        """Apply top_p and min_p, and draw. On so few values, Python is faster than numpy calls."""
        best, temperature = _check_finite(candidates.logits[0]), self._temperature
        weights = [math.exp((logit - best) / temperature) for logit in candidates.logits]
        mass_left, min_p = (self._sampling.top_p or 1) * sum(weights), self._sampling.min_p or 0
        key, winner, highest = self._noise_key(attempt), candidates.tokens[0], 0.0
        for token, weight in zip(candidates.tokens, weights, strict=True):
            if mass_left <= 0 or weight < min_p:
                break
            mass_left -= weight
            if (score := weight / _exponential_noise(key, token)) > highest:
                winner, highest = token, score
        return winner

    def _draw_by_blocks(self, weights: Floats, attempt: int) -> int:
        """Draw a block of the vocabulary, and then a token in that block.

        Two rounds need hundreds of random numbers, where one would need one for each token.
        """
        random = np.random.Generator(np.random.PCG64(self._noise_key(attempt)))
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = _BLOCK * int((blocks / random.standard_exponential(len(blocks))).argmax())
        block = weights[start : start + _BLOCK]
        return start + int((block / random.standard_exponential(len(block))).argmax())

    def _noise_key(self, attempt: int) -> int:
        inputs = b"%d %d %d %d" % (self._seed, self._choice, self._position, attempt)
        return int.from_bytes(hashlib.blake2b(inputs, digest_size=8).digest())


def _exponential_noise(key: int, token: int) -> float:
    """Output number `token` of the SplitMix64 generator, as an exponential variate."""
    bits = (key + token * 0x9E3779B97F4A7C15) & _UINT64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _UINT64
    return -math.log((((bits ^ bits >> 31) >> 12) + 0.5) / 2**52)


def _check_finite(largest_logit: float) -> float:
    if not math.isfinite(largest_logit):
        raise InternalError("The model's output is not a number. Its file may be damaged.")
    return largest_logit
