"""Writes a generation's chunks, and folds them into the unstreamed object. Both ends do both."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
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
    FunctionCall,
    FunctionDelta,
    TextChoice,
    TextChunkChoice,
    TextLogprobs,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from stoker_protocol.messages import ResumedChoice
from stoker_protocol.requests import Body, ChatCompletionRequest


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None = None
    """Given where the call begins."""
    arguments: str = ""


@dataclass(slots=True)
class Echo:
    """A prompt that a text completion repeats in front of its first token."""

    text: str
    logprobs: TextLogprobs | None


@dataclass(slots=True)
class ChoiceDelta:
    """One token's whole effect on one choice, or the choice's end without a token."""

    index: int
    first: bool
    text: str = ""
    finish_reason: FinishReason | None = None
    token: ChunkToken | None = None
    logprob: TokenLogprob | None = None
    offset: int = 0
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    echo: Echo | None = None


class ChunkWriter:
    def __init__(self, stream_id: str, body: Body, model: str, created: int) -> None:
        self._chat = isinstance(body, ChatCompletionRequest)
        self._include_usage = body.include_usage
        self._head = (f"{'chatcmpl' if self._chat else 'cmpl'}-{stream_id}", created, model)

    def write(self, piece: ChoiceDelta) -> Chunk:
        tokens = [piece.token] if piece.token else []
        if self._chat:
            is_content = piece.text or not piece.token or piece.token.part == "content"
            delta = Delta(
                "assistant" if piece.first else None,
                piece.text if is_content else None,
                piece.reasoning or None,
                [self._call(piece.index, each) for each in piece.calls] or None,
            )
            logprobs = ChatLogprobs([piece.logprob]) if piece.logprob else None
            choice = ChatChunkChoice(piece.index, delta, piece.finish_reason, logprobs, tokens)
            return ChatCompletionChunk(*self._head, [choice])
        text = TextChunkChoice(piece.index, piece.text, piece.finish_reason, _legacy(piece), tokens)
        if echo := piece.echo:
            text.text = echo.text + text.text
            text.logprobs = _extended(_extended(None, echo.logprobs), text.logprobs)
        return CompletionChunk(*self._head, [text])

    def write_last(self, pieces: Iterable[ChoiceDelta], usage: Usage) -> list[Chunk]:
        """The usage rides on the last chunk, unless the request asked for a chunk of its own."""
        chunks = [self.write(piece) for piece in pieces]
        if self._include_usage or not chunks:
            chunks.append((ChatCompletionChunk if self._chat else CompletionChunk)(*self._head, []))
        chunks[-1].usage = usage
        return chunks

    def write_aborted(self, choices: Sequence[ResumedChoice], usage: Usage) -> list[Chunk]:
        """End an answer that is not running in a decode loop, given what each choice has so far."""
        deltas = [
            ChoiceDelta(index, first=not choice.tokens, finish_reason="abort")
            for index, choice in enumerate(choices)
            if not choice.finished
        ]
        return self.write_last(deltas, usage)

    def _call(self, choice: int, call: CallDelta) -> ToolCallDelta:
        function = FunctionDelta(call.arguments, call.name)
        if call.name is None:
            return ToolCallDelta(call.index, function)
        digest = hashlib.sha256(f"{self._head[:2]} {choice} {call.index}".encode())
        return ToolCallDelta(call.index, function, f"call_{digest.hexdigest()[:24]}", "function")


def _legacy(piece: ChoiceDelta) -> TextLogprobs | None:
    if (chosen := piece.logprob) is None:
        return None
    top = {each.token: each.logprob for each in chosen.top_logprobs}
    return TextLogprobs([chosen.token], [chosen.logprob], [top], [piece.offset])


def _extended(whole: TextLogprobs | None, more: TextLogprobs | None) -> TextLogprobs | None:
    if more:
        whole = whole or TextLogprobs([], [], [], [])
        for name in whole.__struct_fields__:
            getattr(whole, name).extend(getattr(more, name))
    return whole


@dataclass
class _AccumulatedChoice:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason = "abort"
    chat_logprobs: ChatLogprobs | None = None
    text_logprobs: TextLogprobs | None = None

    def add(self, choice: ChatChunkChoice | TextChunkChoice) -> None:
        if isinstance(choice, ChatChunkChoice):
            self._add_delta(choice.delta)
        else:
            self.texts.append(choice.text)
        self.finish_reason = choice.finish_reason or self.finish_reason
        match choice.logprobs:
            case ChatLogprobs(content):
                self.chat_logprobs = self.chat_logprobs or ChatLogprobs([])
                self.chat_logprobs.content += content
            case TextLogprobs() as more:
                self.text_logprobs = _extended(self.text_logprobs, more)

    def _add_delta(self, delta: Delta) -> None:
        self.texts.append(delta.content or "")
        self.thoughts.append(delta.reasoning_content or "")
        for call in delta.tool_calls or ():
            if call.id and call.function.name:
                self.calls.append(ToolCall(call.id, FunctionCall(call.function.name, "")))
            self.calls[call.index].function.arguments += call.function.arguments

    @property
    def message(self) -> ChatMessage:
        text, thought = "".join(self.texts), "".join(self.thoughts)
        content = text if text or not self.calls else None
        return ChatMessage("assistant", content, thought or None, self.calls or None)


class ChunkAccumulator:
    def __init__(self) -> None:
        self._choices: defaultdict[int, _AccumulatedChoice] = defaultdict(_AccumulatedChoice)

    def add(self, chunk: Chunk) -> ChatCompletion | Completion | None:
        """Take the next chunk. The last one, which has the usage, returns the whole."""
        for choice in chunk.choices:
            self._choices[choice.index].add(choice)
        if chunk.usage is None:
            return None
        head = (chunk.id, chunk.created, chunk.model)
        folded = sorted(self._choices.items())
        if isinstance(chunk, ChatCompletionChunk):
            chats = [ChatChoice(i, c.message, c.finish_reason, c.chat_logprobs) for i, c in folded]
            return ChatCompletion(*head, chats, chunk.usage)
        texts = [
            TextChoice(i, "".join(c.texts), c.finish_reason, c.text_logprobs) for i, c in folded
        ]
        return Completion(*head, texts, chunk.usage)
