"""One of a generation's answers. All its state follows from the tokens that it has accepted."""

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.output.logprobs import log_softmax, report
from stoker_engine.output.sampler import Floats, Sampler
from stoker_engine.output.text import TextStream
from stoker_protocol.chunks import Piece
from stoker_protocol.completions import FinishReason
from stoker_protocol.requests import Body


class Choice:
    def __init__(
        self, index: int, body: Body, seed: int, prompt: list[int], room: int, vocab: Vocabulary
    ) -> None:
        banned = [*vocab.suppressed, *(vocab.ends if body.ignore_eos else ())]
        self._sampler = Sampler(body, seed, index, prompt, banned)
        self._text = TextStream(body.stop_strings)
        self._vocabulary = vocab
        self._alternatives = body.alternatives
        self.limit = min(body.max_completion_tokens or body.max_tokens or room, room)
        self._characters = 0
        self.index = index
        self.generated = 0
        self.finish_reason: FinishReason | None = None

    def advance(self, logits: Floats) -> Piece:
        if self._alternatives is None:
            return self.accept(self._sampler.sample(logits))
        logprobs = log_softmax(logits)
        piece = self.accept(token := self._sampler.sample(logits))
        piece.logprob = report(logprobs, token, self._alternatives, self._vocabulary)
        return piece

    def accept(self, token: int) -> Piece:
        """Take a token, whether it was just sampled or is being replayed."""
        self._sampler.accept(token)
        self.generated += 1
        ends = token in self._vocabulary.ends
        text = self._text.feed(self._vocabulary.shown(token), last=ends)
        if ends or self._text.stopped:
            self.finish_reason = "stop"
        elif self.generated >= self.limit:
            self.finish_reason = "length"
        if self.finish_reason:
            text += self._text.release()
        offset, self._characters = self._characters, self._characters + len(text)
        return Piece(self.index, self.generated == 1, text, self.finish_reason, token, None, offset)

    def abort(self) -> Piece:
        self.finish_reason = "abort"
        return Piece(self.index, self.generated == 0, self._text.release(), "abort")
