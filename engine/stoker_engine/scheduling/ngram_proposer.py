"""Guesses a sequence's next tokens, from where its last few have appeared before.

A guess is only ever checked against what the sampler picks anyway, so it changes no answer.
"""

import sys
from itertools import takewhile

_KEY_LENGTHS = (8, 3)
_LEARNING_RATE = 0.25
# A step with three guesses takes nearly twice as long as one with none, so they must be good.
_GUESSES_BY_TRUST = ((0.98, 15), (0.88, 7), (0.75, 3))


class NgramProposer:
    def __init__(self) -> None:
        self._text = ""
        """The tokens as characters, which `str` can search in C."""
        self._next: int | None = None
        self._trust = 0.5

    def draft(self, tokens: list[int], most: int) -> list[int]:
        self._catch_up(tokens)
        if self._next is None:
            return []
        wanted = next((count for trust, count in _GUESSES_BY_TRUST if self._trust >= trust), 0)
        guess = tokens[self._next : self._next + max(min(wanted, most), 0)]
        return list(takewhile(lambda token: token >= 0, guess))  # No image is ever sampled.

    def _catch_up(self, tokens: list[int]) -> None:
        """Trust follows what would have been guessed, so backing off and returning are free."""
        new = tokens[len(self._text) :]
        for token in new:
            if self._next is None:
                break
            hit = tokens[self._next] == token
            self._trust += _LEARNING_RATE * (hit - self._trust)
            self._next = self._next + 1 if hit else None
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for length in _KEY_LENGTHS:
            if self._next is None and (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                self._next = at + length
