"""Builds a generation's chunks, and accumulates them into a whole response. Both sides use it."""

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
    """The next part of one tool call."""

    index: int
    name: str | None = None
    """The function's name, which only the call's first delta has."""
    arguments: str = ""


@dataclass(slots=True)
class Echo:
    """A prompt that a text completion repeats in front of its first token."""

    text: str
    logprobs: TextLogprobs | None


@dataclass(slots=True)
class ChoiceDelta:
    """Everything that one token adds to a choice, or the end of a choice without a token."""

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
    matched_stop: str | None = None


class ChunkWriter:
    """Converts one stream's `ChoiceDelta`s to OpenAI's chat or text completion chunks."""

    def __init__(self, stream_id: str, body: Body, model: str, created: int) -> None:
        self._chat = isinstance(body, ChatCompletionRequest)
        self._include_usage = body.include_usage
        self._common_fields = (
            f"{'chatcmpl' if self._chat else 'cmpl'}-{stream_id}",
            created,
            model,
        )

    def write(self, change: ChoiceDelta) -> Chunk:
        tokens = [change.token] if change.token else []
        if self._chat:
            is_content = change.text or not change.token or change.token.part == "content"
            delta = Delta(
                "assistant" if change.first else None,
                change.text if is_content else None,
                change.reasoning or None,
                [self._tool_call_delta(change.index, each) for each in change.calls] or None,
            )
            logprobs = ChatLogprobs([change.logprob]) if change.logprob else None
            choice = ChatChunkChoice(
                change.index, delta, change.finish_reason, logprobs, tokens, change.matched_stop
            )
            return ChatCompletionChunk(*self._common_fields, [choice])
        text = TextChunkChoice(
            change.index, change.text, change.finish_reason, _text_logprobs(change), tokens
        )
        text.matched_stop = change.matched_stop
        if echo := change.echo:
            text.text = echo.text + text.text
            text.logprobs = _extend_logprobs(_extend_logprobs(None, echo.logprobs), text.logprobs)
        return CompletionChunk(*self._common_fields, [text])

    def write_last(self, changes: Iterable[ChoiceDelta], usage: Usage) -> list[Chunk]:
        """Return the final chunks. The last has the usage, and with `include_usage` only that."""
        chunks = [self.write(change) for change in changes]
        if self._include_usage or not chunks:
            chunks.append(
                (ChatCompletionChunk if self._chat else CompletionChunk)(*self._common_fields, [])
            )
        chunks[-1].usage = usage
        return chunks

    def write_aborted(self, choices: Sequence[ResumedChoice], usage: Usage) -> list[Chunk]:
        """Return the final chunks of an aborted answer that is not running in the decode loop."""
        deltas = [
            ChoiceDelta(index, first=not choice.tokens, finish_reason="abort")
            for index, choice in enumerate(choices)
            if not choice.finished
        ]
        return self.write_last(deltas, usage)

    def _tool_call_delta(self, choice: int, call: CallDelta) -> ToolCallDelta:
        function = FunctionDelta(call.arguments, call.name)
        if call.name is None:
            return ToolCallDelta(call.index, function)
        digest = hashlib.sha256(f"{self._common_fields[:2]} {choice} {call.index}".encode())
        return ToolCallDelta(call.index, function, f"call_{digest.hexdigest()[:24]}", "function")


def _text_logprobs(change: ChoiceDelta) -> TextLogprobs | None:
    if (chosen := change.logprob) is None:
        return None
    top = {each.token: each.logprob for each in chosen.top_logprobs}
    return TextLogprobs([chosen.token], [chosen.logprob], [top], [change.offset])


def _extend_logprobs(total: TextLogprobs | None, more: TextLogprobs | None) -> TextLogprobs | None:
    if more:
        total = total or TextLogprobs([], [], [], [])
        for name in total.__struct_fields__:
            getattr(total, name).extend(getattr(more, name))
    return total


@dataclass
class _AccumulatedChoice:
    """The text, tool calls and logprobs that one choice has received so far."""

    texts: list[str] = field(default_factory=list)
    reasoning_texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason = "abort"
    matched_stop: str | None = None
    chat_logprobs: ChatLogprobs | None = None
    text_logprobs: TextLogprobs | None = None

    def add(self, choice: ChatChunkChoice | TextChunkChoice) -> None:
        if isinstance(choice, ChatChunkChoice):
            self._add_delta(choice.delta)
        else:
            self.texts.append(choice.text)
        self.finish_reason = choice.finish_reason or self.finish_reason
        self.matched_stop = choice.matched_stop or self.matched_stop
        match choice.logprobs:
            case ChatLogprobs(content):
                self.chat_logprobs = self.chat_logprobs or ChatLogprobs([])
                self.chat_logprobs.content += content
            case TextLogprobs() as more:
                self.text_logprobs = _extend_logprobs(self.text_logprobs, more)

    def _add_delta(self, delta: Delta) -> None:
        self.texts.append(delta.content or "")
        self.reasoning_texts.append(delta.reasoning_content or "")
        for call in delta.tool_calls or ():
            if call.id and call.function.name:
                self.calls.append(ToolCall(call.id, FunctionCall(call.function.name, "")))
            self.calls[call.index].function.arguments += call.function.arguments

    @property
    def message(self) -> ChatMessage:
        text, reasoning = "".join(self.texts), "".join(self.reasoning_texts)
        content = text if text or not self.calls else None
        return ChatMessage("assistant", content, reasoning or None, self.calls or None)


class ChunkAccumulator:
    """Combines a stream's chunks into the response that an unstreamed request would get."""

    def __init__(self) -> None:
        self._choices: defaultdict[int, _AccumulatedChoice] = defaultdict(_AccumulatedChoice)

    def add(self, chunk: Chunk) -> ChatCompletion | Completion | None:
        """Add a chunk. Returns the whole response if it is the last, which has the usage."""
        for choice in chunk.choices:
            self._choices[choice.index].add(choice)
        if chunk.usage is None:
            return None
        common_fields = (chunk.id, chunk.created, chunk.model)
        choices = sorted(self._choices.items())
        if isinstance(chunk, ChatCompletionChunk):
            chats = [
                ChatChoice(i, c.message, c.finish_reason, c.chat_logprobs, c.matched_stop)
                for i, c in choices
            ]
            return ChatCompletion(*common_fields, chats, chunk.usage)
        texts = [
            TextChoice(i, "".join(c.texts), c.finish_reason, c.text_logprobs, c.matched_stop)
            for i, c in choices
        ]
        return Completion(*common_fields, texts, chunk.usage)
