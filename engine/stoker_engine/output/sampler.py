"""Samples tokens. The random draw depends only on the seed, the choice and the position."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.errors import InternalError
from stoker_protocol.options import Sampling

Floats = NDArray[np.float32]
Tokens = NDArray[np.intp]

_BLOCK = 256
_MAX_SPARSE_BIAS = 2048  # Above this, adding a dense row is faster than indexing.
_GREEDY_BELOW = 1e-5
_LOWEST_LOGIT = np.finfo(np.float32).min  # Only a banned token has less.
_MAX_FACTOR = 1e30  # Larger factors overflow float32, and this one has the same effect.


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
        self._bit_generator = np.random.Philox(key=[seed, choice])
        self._rng_state = self._bit_generator.state
        self._random = np.random.Generator(self._bit_generator)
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
        is_greedy = self._temperature < _GREEDY_BELOW
        tokens = None if is_greedy else self._top_k_candidates(logits)
        weights = logits if tokens is None else logits[tokens]
        best = int(weights.argmax())
        if not math.isfinite(max_logit := weights[best]):
            raise InternalError("The model's output is not a number. Its file may be damaged.")
        if is_greedy:
            return best
        weights -= max_logit
        if self._temperature != 1:
            weights /= min(self._temperature, _MAX_FACTOR)
        np.exp(weights, out=weights)
        if cutoff := self._cutoff(weights):
            kept = weights >= cutoff
            if np.count_nonzero(kept) == 1:  # A confident model often leaves nothing to draw.
                return best if tokens is None else int(tokens[best])
            weights *= kept
        return self._draw(weights, tokens, attempt)

    def sample_ahead(self, logits: Floats, ahead: int) -> int:
        """Sample a drafter's logits with a later position's noise, so that both often agree."""
        self._position += ahead
        try:
            return self.sample(logits)
        finally:
            self._position -= ahead

    def _top_k_candidates(self, logits: Floats) -> Tokens | None:
        """Return a small superset of the top k tokens, or None if this shortcut does not apply."""
        if not 0 < (top_k := self._sampling.top_k or 0) <= (blocks := len(logits) // _BLOCK):
            return None
        maxima = logits[: blocks * _BLOCK].reshape(_BLOCK, blocks).max(axis=0)
        maxima.sort()  # Any NaN comes last. The caller then checks all the logits.
        if not math.isfinite(maxima[-1]):
            return None
        return np.flatnonzero(logits >= max(maxima[-top_k], _LOWEST_LOGIT))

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

    def _draw(self, weights: Floats, tokens: Tokens | None, attempt: int) -> int:
        """Draw a block of the vocabulary, and then a token in that block, by the Gumbel-max trick.

        Each weight is divided by its own exponential noise, and the largest result wins. The draw
        is exact. Unlike a draw from the cumulative distribution, it rarely changes when the logits
        shift slightly, as they do with a batch's shape. Two rounds need hundreds of random numbers,
        where one round would need one for each token in the vocabulary.
        """
        self._rng_state["state"]["counter"][1:3] = self._position, attempt
        self._bit_generator.state = self._rng_state
        noise = self._random.standard_exponential(_BLOCK)
        if tokens is None:
            blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        else:
            blocks = np.bincount(tokens // _BLOCK, weights)
        winner = int((blocks / self._random.standard_exponential(len(blocks))).argmax())
        start, end = winner * _BLOCK, (winner + 1) * _BLOCK
        if tokens is None:
            block = weights[start:end]
            return start + int((block / noise[: len(block)]).argmax())
        inside = slice(*tokens.searchsorted((start, end)))
        return int(tokens[inside][(weights[inside] / noise[tokens[inside] - start]).argmax()])
