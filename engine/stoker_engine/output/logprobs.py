"""Log probabilities of generated tokens, and of prompt tokens for `echo`.

They are the model's raw values, before any penalty, bias or temperature.
"""

import codecs
from itertools import accumulate

import numpy as np

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.output.sampler import Floats
from stoker_protocol.chunks import Echo
from stoker_protocol.completions import TextLogprobs, TokenLogprob, TopLogprob
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import CompletionRequest

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends.
MAX_LOGPROBS = 4_000_000
"""The limit for one request's prompts, including alternatives. They are all sent at once."""


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def token_logprob(
    logprobs: Floats, token: int, alternatives: int, vocabulary: Vocabulary
) -> TokenLogprob:
    """Describe a token's log probability, and those of the most likely alternatives."""

    def describe(each: int) -> tuple[str, float, list[int]]:
        # A sampled control token gets no text, so that the tokens' texts add up to the answer.
        piece = (
            vocabulary.visible_piece(each)
            if each == token
            else vocabulary.piece(each, special=True)
        )
        text = piece.decode(errors="backslashreplace")
        return text, max(float(logprobs[each]), _MIN_LOGPROB), list(piece)

    best = np.argpartition(logprobs, -alternatives)[-alternatives:].tolist() if alternatives else []
    best.sort(key=lambda each: -logprobs[each])
    return TokenLogprob(*describe(token), [TopLogprob(*describe(each)) for each in best])


class PromptEcho:
    """One prompt's text and log probabilities, which all of its choices share."""

    def __init__(
        self,
        original: str | list[int],
        tokens: list[int],
        alternatives: int | None,
        vocabulary: Vocabulary,
    ) -> None:
        self._tokens, self._alternatives, self._vocabulary = tokens, alternatives, vocabulary
        text = original if isinstance(original, str) else vocabulary.decode(tokens)
        self.echo = Echo(text, None if alternatives is None else self._initial_logprobs(text))

    @property
    def next_position(self) -> int | None:
        """The first position whose logits are still needed. They score the token after it."""
        logprobs = self.echo.logprobs
        if logprobs is None or len(logprobs.token_logprobs) == len(self._tokens):
            return None
        return len(logprobs.token_logprobs) - 1

    def score(self, start: int, rows: list[Floats]) -> None:
        """Record the logits of the positions from `start` on, skipping any already scored."""
        logprobs, alternatives = self.echo.logprobs, self._alternatives or 0
        for position, logits in enumerate(rows, start):
            if logprobs and position == self.next_position:
                token = self._tokens[position + 1]
                entry = token_logprob(log_softmax(logits), token, alternatives, self._vocabulary)
                top = {each.token: each.logprob for each in entry.top_logprobs}
                logprobs.token_logprobs.append(entry.logprob)
                logprobs.top_logprobs.append(top)

    def _initial_logprobs(self, text: str) -> TextLogprobs:
        """List the tokens and their offsets. The first token never has a log probability."""
        vocabulary = self._vocabulary
        pieces = [vocabulary.piece(token, special=True) for token in self._tokens]
        if self._tokens[0] == vocabulary.bos and not text.encode().startswith(pieces[0]):
            pieces[0] = b""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts = [*map(decoder.decode, pieces)]
        # SentencePiece puts a space in front of the text that it tokenises.
        padding = "".join(texts).startswith(f" {text}")
        starts = accumulate(map(len, texts[:-1]), initial=-padding)
        names = [piece.decode(errors="backslashreplace") for piece in pieces]
        return TextLogprobs(names, [None], [None], [max(start, 0) for start in starts])


def check_echo_size(body: CompletionRequest, prompt_tokens: int) -> None:
    if body.alternatives is None:
        return
    if (count := prompt_tokens * body.n * (1 + body.alternatives)) > MAX_LOGPROBS:
        message = f"`echo` asks for {count} log probabilities, and the limit is {MAX_LOGPROBS}"
        raise InvalidRequestError(message, param="echo", limit=MAX_LOGPROBS)
