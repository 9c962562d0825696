"""One choice's place in a grammar. No call does more work than one step needs."""

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_FORCED_BYTES = 2**17
"""In one run. Each choice finds a run by itself, so they share this, unless it opens the format."""

# llguidance tokenises all the text that is forced, for each mask and each list of forced tokens.
# So a run that is longer than this is tokenised here, this many bytes at a time.
_WINDOW = 256
_UNSETTLED = 4  # Tokens at the end of a window that the text after it could change.
_SPECIAL_TOKEN = re.compile(rb"\xff\[(\d+)\]")


class GrammarMatcher:
    """Wraps llguidance's matcher."""

    def __init__(
        self, matcher: "LLMatcher", tokenizer: "LLTokenizer", choices: int, forces: bool
    ) -> None:
        self._matcher, self._tokenizer, self._choices = matcher, tokenizer, choices
        self._forces = forces
        self._known = len(self._forced_bytes())
        """How many forced bytes were found last."""

    @property
    def accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def accept(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    def read(self, text: bytes) -> bool:
        return not text or self._matcher.consume_tokens(self._tokenizer.tokenize_bytes(text))

    def forced(self) -> list[int]:
        """The first of the tokens that are certain to come next."""
        return self._start_of_long_run() or self._matcher.compute_ff_tokens()

    def allowed(self) -> NDArray[np.bool_]:
        if run := self._start_of_long_run():
            allowed = np.zeros(self._tokenizer.vocab_size, np.bool_)
            allowed[run[0]] = True
            return allowed
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(np.bool_)
        if self._matcher.is_error():
            raise stuck(self._matcher.get_error().partition("\n")[0])
        return allowed

    def _forced_bytes(self) -> bytes:
        """llguidance would look for these even in a grammar that has turned forcing off."""
        return self._matcher.compute_ff_bytes() if self._forces else b""

    def _start_of_long_run(self) -> list[int]:
        run = self._forced_bytes()
        found, self._known = len(run) - self._known, len(run)
        if len(run) <= _WINDOW:
            return []
        if max(len(run), found * self._choices) > MAX_FORCED_BYTES:
            raise stuck(
                f"it forces {len(run)} bytes in a row, and the limit is {MAX_FORCED_BYTES} for all"
                " choices together"
            )
        if special := _SPECIAL_TOKEN.match(run):
            return [int(special[1])]
        tokens = self._tokenizer.tokenize_bytes(run[:_WINDOW].partition(b"\xff")[0])
        return tokens[:-_UNSETTLED] or tokens[:1]


def stuck(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The answer's grammar cannot go on: {reason}")
