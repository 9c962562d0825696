"""Speculative decoding by prompt lookup: drafts what followed the last n-gram earlier in the text.

A draft token is accepted only if the sampler picks it anyway, so drafting changes no answer.
"""

import sys
from itertools import takewhile

_NGRAM_LENGTHS = (8, 3)
_LEARNING_RATE = 0.25
# A step with three draft tokens takes nearly twice as long as one with none, so most must be right.
_DRAFT_LENGTH_BY_HIT_RATE = ((0.98, 15), (0.88, 7), (0.75, 3))


class NgramProposer:
    """Proposes draft tokens for one sequence, and more of them the more often it is right."""

    def __init__(self) -> None:
        self._text = ""
        """The tokens as characters, which `str` can search in C."""
        self._match_end: int | None = None
        """The index of the token that followed the matching n-gram."""
        self._hit_rate = 0.5

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        self._update(tokens)
        if (start := self._match_end) is None:
            return []
        lengths = (length for rate, length in _DRAFT_LENGTH_BY_HIT_RATE if self._hit_rate >= rate)
        draft = tokens[start : start + max(min(next(lengths, 0), limit), 0)]
        return list(takewhile(lambda token: token >= 0, draft))  # An image is never sampled.

    def _update(self, tokens: list[int]) -> None:
        """The hit rate counts predictions that were not proposed too, so it recovers at no cost."""
        new = tokens[len(self._text) :]
        for token in new:
            if self._match_end is None:
                break
            hit = tokens[self._match_end] == token
            self._hit_rate += _LEARNING_RATE * (hit - self._hit_rate)
            self._match_end = self._match_end + 1 if hit else None
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for length in _NGRAM_LENGTHS:
            if self._match_end is None:
                start = self._text.rfind(self._text[-length:], 0, -1)
                self._match_end = start + length if start >= 0 else None
