"""Proposes draft tokens by suffix matching, as in prompt lookup and SuffixDecoding.

When a sequence's last tokens also occur elsewhere, what followed them there is a draft. It is
accepted only where the sampler picks the same tokens anyway, so drafting changes no answer.

Tokens are kept as the characters of a `str`, which Python can search in C.
"""

import sys
from collections.abc import Iterable
from typing import NamedTuple

_SUFFIX_LENGTHS = (3, 6, 16)
_SEPARATOR = chr(sys.maxunicode)  # It also stands for an image, which is never sampled.
_MAX_HISTORY_TOKENS = 32_768
# A search reads every source, so after this many have failed, only every fourth step searches.
_MAX_FAILED_SEARCHES, _SEARCH_INTERVAL = 8, 4
_PREDICTION_MATCH_LENGTH = 8  # The start of a prediction is trusted like a match of this length.
# The chance that a match goes on, by the bit length of the match so far. These count as
# `_PRIOR_WEIGHT` observations, and each sequence then learns its own.
_PRIOR_CHANCES = (0.0, 0.0, 0.35, 0.55, 0.8, 0.92, 0.96)
_PRIOR_WEIGHT, _MAX_WEIGHT = 4, 32


class Draft(NamedTuple):
    """Proposed tokens, and for each the chance that it and all before it are accepted."""

    tokens: list[int]
    chances: list[float]


NO_DRAFT = Draft([], [])


class OutputHistory:
    """The latest answers that one model gave to one client. Any thread may read `text`."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, tokens: Iterable[int]) -> None:
        self.text = (self.text + _as_text(tokens) + _SEPARATOR)[-_MAX_HISTORY_TOKENS:]


class PredictedText:
    """The text that a request expects its answer to repeat."""

    def __init__(self, tokens: list[int]) -> None:
        self.text = text = _as_text(tokens)
        self._run_length = size = min(_SUFFIX_LENGTHS[0], len(text))
        self._runs = {text[start : start + size] for start in range(len(text) - size + 1)}

    def count_accepted(self, answer: list[int]) -> int:
        """Count the answer's tokens that are in a run of three which the prediction has too."""
        text, size, count, counted_to = _as_text(answer), self._run_length, 0, 0
        for end in range(size, len(text) + 1):
            if text[end - size : end] in self._runs:
                count, counted_to = count + min(size, end - counted_to), end
        return min(count, len(self.text))


class SuffixProposer:
    """Drafts for one sequence, from its prediction, its own tokens and its client's history."""

    def __init__(self, prompt_length: int, history: str = "", prediction: str = "") -> None:
        self.prompt_length = prompt_length
        self._sources = [prediction, "", history]
        """The sequence's own tokens are in the middle."""
        self._source = self._position = 0
        """Where the token that followed the last match is."""
        self._match_length = _PREDICTION_MATCH_LENGTH if prediction else 0
        self._failed_searches = 0
        self._chances = list(_PRIOR_CHANCES)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIOR_CHANCES)

    def propose(self, tokens: list[int], limit: int) -> Draft:
        self._update(tokens)
        if not self._match_length:
            return NO_DRAFT
        text = self._sources[self._source][self._position : self._position + limit]
        draft, chance = Draft([*map(ord, text.partition(_SEPARATOR)[0])], []), 1.0
        for length in range(self._match_length, self._match_length + len(draft.tokens)):
            chance *= self._chances[_bucket(length)]
            draft.chances.append(chance)
        return draft

    def _update(self, tokens: list[int]) -> None:
        """Follow the match through the new tokens. It learns even when no draft was verified."""
        known = len(self._sources[1])
        self._sources[1] += _as_text(tokens[known:])
        for token in self._sources[1][max(known, self.prompt_length) :]:
            if not self._match_length:
                break
            hit = self._sources[self._source].startswith(token, self._position)
            bucket = _bucket(self._match_length)
            self._weights[bucket] = weight = min(self._weights[bucket] + 1, _MAX_WEIGHT)
            self._chances[bucket] += (hit - self._chances[bucket]) / weight
            self._position += hit
            self._match_length = self._match_length + 1 if hit else 0
        if not self._match_length:
            failed = self._failed_searches
            if failed < _MAX_FAILED_SEARCHES or failed % _SEARCH_INTERVAL == 0:
                self._search()
            self._failed_searches = 0 if self._match_length else failed + 1

    def _search(self) -> None:
        """Find the longest suffix that occurs in a source, and is not at that source's end."""
        own = self._sources[1]
        last_source, last_position = self._source, self._position
        for length in _SUFFIX_LENGTHS:
            suffix = own[-length:]
            for source, text in enumerate(self._sources):
                # After an edit, a copy most likely goes on just past where it stopped.
                start = text.find(suffix, last_position, -1) if source == last_source else -1
                if start >= 0 or (start := text.rfind(suffix, 0, -1)) >= 0:
                    self._source, self._position = source, start + len(suffix)
                    self._match_length = length
                    break
            else:
                return


def _bucket(match_length: int) -> int:
    return min(match_length.bit_length(), len(_PRIOR_CHANCES) - 1)


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token) if 0 <= token < sys.maxunicode else _SEPARATOR for token in tokens])
