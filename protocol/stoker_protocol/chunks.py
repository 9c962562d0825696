"""Writes a generation's chunks, and folds them into the unstreamed object. Both ends do both."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker_protocol.completions import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    ChatMessage,
    Chunk,
    ChunkToken,
    Completion,
    CompletionChunk,
    Delta,
    FinishReason,
    TextChoice,
    TextChunkChoice,
    TextLogprobs,
    TokenLogprob,
    Usage,
)
from stoker_protocol.requests import Body, ChatCompletionRequest


@dataclass(slots=True)
class Piece:
    """One token's whole effect on one choice, or the choice's end without a token."""

    index: int
    first: bool
    text: str = ""
    finish_reason: FinishReason | None = None
    token: int | None = None
    logprob: TokenLogprob | None = None
    offset: int = 0


class ChunkWriter:
    def __init__(self, stream_id: str, body: Body, model: str, created: int) -> None:
        self._chat = isinstance(body, ChatCompletionRequest)
        self._include_usage = body.include_usage
        self._head = (f"{'chatcmpl' if self._chat else 'cmpl'}-{stream_id}", created, model)

    def write(self, piece: Piece) -> Chunk:
        tokens = [] if piece.token is None else [ChunkToken(piece.token, piece.text)]
        if self._chat:
            delta = Delta("assistant" if piece.first else None, piece.text)
            logprobs = ChatLogprobs([piece.logprob]) if piece.logprob else None
            choice = ChatChunkChoice(piece.index, delta, piece.finish_reason, logprobs, tokens)
            return ChatCompletionChunk(*self._head, [choice])
        text = TextChunkChoice(piece.index, piece.text, piece.finish_reason, _legacy(piece), tokens)
        return CompletionChunk(*self._head, [text])

    def write_last(self, pieces: Iterable[Piece], usage: Usage) -> list[Chunk]:
        """The usage rides on the last chunk, unless the request asked for a chunk of its own."""
        chunks = [self.write(piece) for piece in pieces]
        if self._include_usage or not chunks:
            chunks.append((ChatCompletionChunk if self._chat else CompletionChunk)(*self._head, []))
        chunks[-1].usage = usage
        return chunks


def _legacy(piece: Piece) -> TextLogprobs | None:
    if (chosen := piece.logprob) is None:
        return None
    top = {each.token: each.logprob for each in chosen.top_logprobs}
    return TextLogprobs([chosen.token], [chosen.logprob], [top], [piece.offset])


@dataclass
class _FoldedChoice:
    texts: list[str] = field(default_factory=list)
    finish_reason: FinishReason = "abort"
    chat_logprobs: ChatLogprobs | None = None
    text_logprobs: TextLogprobs | None = None

    def add(self, choice: ChatChunkChoice | TextChunkChoice) -> None:
        text = choice.delta.content if isinstance(choice, ChatChunkChoice) else choice.text
        self.texts.append(text or "")
        self.finish_reason = choice.finish_reason or self.finish_reason
        match choice.logprobs:
            case ChatLogprobs(content):
                self.chat_logprobs = self.chat_logprobs or ChatLogprobs([])
                self.chat_logprobs.content += content
            case TextLogprobs() as more:
                whole = self.text_logprobs = self.text_logprobs or TextLogprobs([], [], [], [])
                for name in whole.__struct_fields__:
                    getattr(whole, name).extend(getattr(more, name))


class Fold:
    def __init__(self) -> None:
        self._choices: defaultdict[int, _FoldedChoice] = defaultdict(_FoldedChoice)

    def add(self, chunk: Chunk) -> ChatCompletion | Completion | None:
        """Take the next chunk. The last one, which has the usage, returns the whole."""
        for choice in chunk.choices:
            self._choices[choice.index].add(choice)
        if chunk.usage is None:
            return None
        head = (chunk.id, chunk.created, chunk.model)
        folded = [(i, "".join(each.texts), each) for i, each in sorted(self._choices.items())]
        if isinstance(chunk, ChatCompletionChunk):
            messages = [
                ChatChoice(
                    i, ChatMessage("assistant", text), each.finish_reason, each.chat_logprobs
                )
                for i, text, each in folded
            ]
            return ChatCompletion(*head, messages, chunk.usage)
        texts = [
            TextChoice(i, text, each.finish_reason, each.text_logprobs) for i, text, each in folded
        ]
        return Completion(*head, texts, chunk.usage)
