"""Tracks one choice's position in a grammar. Each call does only the work that one step needs."""

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_FORCED_BYTES = 2**17
"""The limit on one run of forced text.

Each choice computes a run separately, so a request's choices share this limit. A run at the very
start of the grammar is computed only once, and is not multiplied by the number of choices.
"""

# llguidance tokenises the whole forced run for every mask and every list of forced tokens. So a run
# that is longer than this is tokenised here instead, this many bytes at a time.
_WINDOW = 256
_UNSTABLE_TOKENS = 4  # The last tokens of a window, which the text after it could change.
_SPECIAL_TOKEN = re.compile(rb"\xff\[(\d+)\]")


class GrammarMatcher:
    """An llguidance matcher, with bounded work on long runs of forced text."""

    def __init__(
        self, matcher: "LLMatcher", tokenizer: "LLTokenizer", choices: int, fast_forward: bool
    ) -> None:
        self._matcher, self._tokenizer, self._choices = matcher, tokenizer, choices
        self._fast_forward = fast_forward
        self._forced_length = len(self._forced_bytes())
        """The length of the forced run at the last check."""

    @property
    def accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def accept(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    def accept_text(self, text: bytes) -> bool:
        return not text or self._matcher.consume_tokens(self._tokenizer.tokenize_bytes(text))

    def forced_tokens(self) -> list[int]:
        """Return the next tokens that the grammar forces. A long run is returned in parts."""
        return self._start_of_long_run() or self._matcher.compute_ff_tokens()

    def allowed_mask(self) -> NDArray[np.bool_]:
        if run := self._start_of_long_run():
            mask = np.zeros(self._tokenizer.vocab_size, np.bool_)
            mask[run[0]] = True
            return mask
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(np.bool_)
        if self._matcher.is_error():
            raise grammar_error(self._matcher.get_error().partition("\n")[0])
        return mask

    def _forced_bytes(self) -> bytes:
        """Return the forced text. llguidance would compute it even if the grammar disables that."""
        return self._matcher.compute_ff_bytes() if self._fast_forward else b""

    def _start_of_long_run(self) -> list[int]:
        """Return the first tokens of a forced run that is longer than the window, or else []."""
        run = self._forced_bytes()
        new_bytes, self._forced_length = len(run) - self._forced_length, len(run)
        if len(run) <= _WINDOW:
            return []
        if max(len(run), new_bytes * self._choices) > MAX_FORCED_BYTES:
            raise grammar_error(
                f"it forces {len(run)} bytes in a row, and the limit is {MAX_FORCED_BYTES} for all"
                " choices together"
            )
        if special := _SPECIAL_TOKEN.match(run):
            return [int(special[1])]
        tokens = self._tokenizer.tokenize_bytes(run[:_WINDOW].partition(b"\xff")[0])
        return tokens[:-_UNSTABLE_TOKENS] or tokens[:1]


def grammar_error(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The answer's grammar cannot go on: {reason}")
