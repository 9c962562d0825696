"""The model's own log probabilities, before any penalty, bias or temperature."""

import numpy as np

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.output.sampler import Floats
from stoker_protocol.completions import TokenLogprob, TopLogprob

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends.


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def report(logprobs: Floats, token: int, alternatives: int, vocabulary: Vocabulary) -> TokenLogprob:
    def describe(each: int) -> tuple[str, float, list[int]]:
        # A control token that was chosen has no text, so that the tokens join to the answer.
        piece = (
            vocabulary.visible_piece(each)
            if each == token
            else vocabulary.piece(each, special=True)
        )
        text = piece.decode(errors="backslashreplace")
        return text, max(float(logprobs[each]), _IMPOSSIBLE), list(piece)

    best = np.argpartition(logprobs, -alternatives)[-alternatives:].tolist() if alternatives else []
    best.sort(key=lambda each: -logprobs[each])
    return TokenLogprob(*describe(token), [TopLogprob(*describe(each)) for each in best])
