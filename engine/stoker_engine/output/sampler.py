"""Picks each token. The draw depends on the seed, the choice and the position, and on no state."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.errors import InternalError
from stoker_protocol.options import Sampling

Floats = NDArray[np.float32]
Tokens = NDArray[np.intp]

_BLOCK = 256
_MOST_SPARSE = 2048  # Adding a whole row costs less than indexing more tokens than this.
_GREEDY_BELOW = 1e-5
_HUGE = 1e30  # Larger factors overflow float32, and this one has the same effect.


class LogitBias:
    """What is added to the logits at each step. All of a generation's choices share it."""

    def __init__(self, logit_bias: Mapping[int, float], banned: Iterable[int] = ()) -> None:
        bias = {**logit_bias, **dict.fromkeys(banned, -np.inf)}
        tokens, values = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        self._where: Tokens | slice = tokens
        self._values = values
        if len(bias) > _MOST_SPARSE:
            self._values = np.zeros(tokens.max() + 1, np.float32)
            self._values[tokens], self._where = values, slice(len(self._values))

    def add_to(self, logits: Floats) -> None:
        if len(self._values):
            logits[self._where] += self._values


class _TokenCounts:
    """How often each token has come, in arrays that a step can use as they are."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._table = np.zeros((2, _BLOCK), np.intp)

    def add(self, token: int) -> None:
        at = self._places.setdefault(token, len(self._places))
        if at == self._table.shape[1]:
            self._table = np.hstack([self._table, np.zeros_like(self._table)])
        self._table[0, at] = token
        self._table[1, at] += 1

    @property
    def tokens_and_counts(self) -> Tokens:
        return self._table[:, : len(self._places)]


class Sampler:
    def __init__(
        self, sampling: Sampling, seed: int, choice: int, prompt: list[int], bias: LogitBias
    ) -> None:
        self._sampling = sampling
        self._temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._bits = np.random.Philox(key=[seed, choice])
        self._start = self._bits.state
        self._random = np.random.Generator(self._bits)
        self._bias = bias
        self._repetition = min(max(sampling.repetition_penalty or 1, 1 / _HUGE), _HUGE)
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
        """Pick the next token, overwriting `logits`. Each attempt has a draw of its own."""
        if self._counts:
            self._penalise(logits, *self._counts.tokens_and_counts)
        self._bias.add_to(logits)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InternalError("The model's output is not a number. Its file may be damaged.")
        if self._temperature < _GREEDY_BELOW:
            return best
        peak, tokens = logits[best], self._contenders(logits)
        weights = logits if tokens is None else logits[tokens]
        weights -= peak
        if self._temperature != 1:
            weights /= min(self._temperature, _HUGE)
        np.exp(weights, out=weights)
        if cutoff := self._cutoff(weights):
            weights *= weights >= cutoff
        return self._draw(weights, tokens, attempt)

    def _contenders(self, logits: Floats) -> Tokens | None:
        """A few tokens that include the top k, found in two cheap passes over the vocabulary."""
        if not 0 < (top_k := self._sampling.top_k or 0) <= (blocks := len(logits) // _BLOCK):
            return None
        peaks = logits[: blocks * _BLOCK].reshape(_BLOCK, blocks).max(axis=0)
        peaks.sort()
        return np.flatnonzero(logits >= peaks[-top_k])

    def _penalise(self, logits: Floats, generated: Tokens, counts: Tokens) -> None:
        frequency = self._sampling.frequency_penalty or 0
        presence = self._sampling.presence_penalty or 0
        if self._repetition != 1:
            seen = np.concatenate([self._in_prompt, generated])
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / self._repetition, old * self._repetition)
        logits[generated] -= counts.astype(np.float32) * frequency + presence

    def _cutoff(self, weights: Floats) -> float:
        """The least weight that passes top_k, then top_p, then min_p. The greatest weight is 1."""
        top_k, top_p = self._sampling.top_k or 0, self._sampling.top_p or 1
        cutoff = 0.0
        if 0 < top_k < len(weights):
            weights = np.partition(weights, -top_k)[-top_k:]
            cutoff = float(weights[0])
        if top_p < 1:
            total = float(weights.sum())
            # All weights under this bound together are less than what top_p leaves out, so
            # none of them is in the nucleus, and they need no sorting.
            bound = min((1 - top_p) * total / len(weights), 1)
            ranked = np.sort(weights[weights >= bound])[::-1]
            last = np.searchsorted(ranked.cumsum(dtype=np.float64), top_p * total)
            cutoff = float(ranked[min(int(last), len(ranked) - 1)])
        return max(cutoff, self._sampling.min_p or 0)

    def _draw(self, weights: Floats, tokens: Tokens | None, attempt: int) -> int:
        """Race the blocks of the vocabulary, then the tokens in the block that won.

        In a race, each weight is divided by its own exponential noise and the largest wins. That
        is an exact draw, and unlike a cumulative one it rarely changes when the logits shift a
        little, as they do with a batch's shape. Two rounds need hundreds of random numbers,
        where one would need a vocabulary's worth.
        """
        self._start["state"]["counter"][1:3] = self._position, attempt
        self._bits.state = self._start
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
