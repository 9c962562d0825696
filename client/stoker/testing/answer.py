"""Turns a scripted answer into the chunks that a real worker would send for it."""

import re
from collections.abc import Iterator, Sequence
from itertools import count

from stoker.testing.script import (
    AnswerStep,
    Reasoning,
    Report,
    Script,
    Step,
    ToolCall,
    Work,
    encode_arguments,
    perform,
)
from stoker_protocol.chunks import CallDelta, ChoiceDelta, ChunkWriter
from stoker_protocol.completions import Chunk, ChunkToken, Part, Usage
from stoker_protocol.errors import (
    AbortedError,
    ContextWindowSizeExceededError,
    InvalidRequestError,
    StokerError,
)
from stoker_protocol.messages import ResumedChoice
from stoker_protocol.requests import Body, ChatCompletionRequest, TextPart
from stoker_protocol.results import ChunkBatch, StreamInfo

_TOKEN = re.compile(r"\s*\w+|\s*\S|\s+")


class Tokenizer:
    """Makes a token of each word and each punctuation mark, and numbers them as it meets them."""

    def __init__(self) -> None:
        self._ids = {"": 0}  # The end token.

    def id_of(self, piece: str) -> int:
        return self._ids.setdefault(piece, len(self._ids))

    def encode(self, text: str) -> list[int]:
        return [self.id_of(piece) for piece in _TOKEN.findall(text)]

    def decode(self, tokens: list[int]) -> str:
        pieces = list(self._ids)
        if unknown := [each for each in tokens if not 0 <= each < len(pieces)]:
            raise InvalidRequestError(f"The scripted worker has made no token {unknown[0]}")
        return "".join(pieces[each] for each in tokens)

    def encode_prompt(self, body: Body) -> list[int]:
        if not isinstance(body, ChatCompletionRequest):
            prompt = body.prompts[0]
            return self.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = []
        for message in body.messages:
            texts = [each.text for each in message.parts if isinstance(each, TextPart)]
            calls = [each.function.name + each.function.arguments for each in message.tool_calls]
            tokens += self.encode(" ".join([f"{message.role}:", *texts, *calls]).rstrip())
        return tokens


class Answer:
    """One stream. It keeps its chunks through a crash, where a real worker would replay them."""

    def __init__(
        self,
        stream_id: str,
        body: Body,
        info: StreamInfo,
        steps: Sequence[AnswerStep],
        tokenizer: Tokenizer,
    ) -> None:
        self.body, self.info, self.steps = body, info, steps
        self.is_open = True
        self._tokenizer = tokenizer
        self._writer = ChunkWriter(stream_id, body, info.model_id, info.created)
        self._chunks: list[Chunk] = []
        self._tokens: list[ChunkToken] = []
        self._error: StokerError | None = None
        self._script = Script(self._apply_limits())

    @property
    def ended(self) -> bool:
        return bool(self._error or (self._chunks and self._chunks[-1].usage))

    def check_start(self) -> None:
        """Raise the error that a script begins with, or that says why no model could answer so."""
        chat = self.body if isinstance(self.body, ChatCompletionRequest) else None
        names = [each.name for each in chat.callable_functions] if chat else []
        for step in self.steps:
            if isinstance(step, ToolCall) and step.name not in names:
                raise InvalidRequestError(
                    f"The script calls the tool {step.name!r}, and the request allows calls to:"
                    f" {', '.join(names) or 'none'}"
                )
            if isinstance(step, Reasoning) and not chat:
                raise InvalidRequestError("The script reasons, which only a chat can do")
        if self.steps and isinstance(self.steps[0], StokerError):
            error = self._script.peek()
            assert isinstance(error, StokerError)
            raise error

    def pull(self, after: int, report: Report) -> Work[ChunkBatch[Chunk]]:
        """Perform a step only once the client has every earlier chunk, so that tests repeat."""
        while self.is_open:
            while not self.ended and isinstance(delta := self._script.peek(), ChoiceDelta):
                self._script.advance()
                self._write(delta)
            if chunks := self._chunks[after:]:
                return ChunkBatch(chunks, done=chunks[-1].usage is not None)
            if self._error:
                raise self._error
            if self.ended:
                return ChunkBatch([], done=True)
            match step := self._script.peek():
                case StokerError():
                    self._error = step
                case None | ChoiceDelta():
                    yield None
                case _:
                    self._script.advance()
                    yield perform(step, report)
        raise AbortedError("The stream was closed")

    def interrupt(self) -> None:
        if not self.ended:
            choice = ResumedChoice([each.id for each in self._tokens])
            self._chunks += self._writer.write_aborted([choice], self._usage())

    def _write(self, delta: ChoiceDelta) -> None:
        assert delta.token
        self._tokens.append(delta.token)
        if delta.finish_reason:
            self._chunks += self._writer.write_last([delta], self._usage())
        else:
            self._chunks.append(self._writer.write(delta))

    def _usage(self) -> Usage:
        reasoning = sum(each.part == "reasoning" for each in self._tokens)
        return Usage.of(self.info.prompt_tokens, len(self._tokens), reasoning)

    def _apply_limits(self) -> Iterator[Step | ChoiceDelta]:
        """End the answer at its first stop string, at `max_tokens` or at the end of the context."""
        body, room = self.body, self.info.context_size - self.info.prompt_tokens
        max_tokens = min(body.max_completion_tokens or body.max_tokens or room, room)
        content = "".join(each for each in self.steps if isinstance(each, str))
        found = [(content.find(each), each) for each in body.stop_strings if each in content]
        stop_start, stop = min(found, default=(len(content), None))
        length = generated = 0
        for step in self._split_into_tokens():
            if not isinstance(step, ChoiceDelta):
                yield step
                continue
            assert step.token
            step.first, generated = generated == 0, generated + 1
            start, length = length, length + len(step.text)
            if step.token.part == "content":
                step.token.text = step.text = step.text[: max(stop_start - start, 0)]
            if stop and length >= stop_start + len(stop):
                step.finish_reason, step.matched_stop = "stop", stop
            elif generated == max_tokens:
                step.finish_reason = step.finish_reason or "length"
            yield step
            if step.finish_reason:
                return

    def _split_into_tokens(self) -> Iterator[Step | ChoiceDelta]:
        def delta(piece: str, part: Part) -> ChoiceDelta:
            token = ChunkToken(self._tokenizer.id_of(piece), piece, part)
            text, reasoning = (piece if part == each else "" for each in ("content", "reasoning"))
            return ChoiceDelta(0, False, text, token=token, reasoning=reasoning)

        call_indexes = count()
        for step in self.steps:
            match step:
                case str():
                    yield from (delta(each, "content") for each in _TOKEN.findall(step))
                case Reasoning(text):
                    yield from (delta(each, "reasoning") for each in _TOKEN.findall(text))
                case ToolCall(name):
                    index = next(call_indexes)
                    arguments = [
                        CallDelta(index, None, each)
                        for each in _TOKEN.findall(encode_arguments(step))
                    ]
                    for call in (CallDelta(index, name), *arguments):
                        change = delta(call.name or call.arguments, "tool_call")
                        change.calls = [call]
                        yield change
                case ContextWindowSizeExceededError():
                    # A conversation reads these details to decide whether to drop old turns.
                    counts = {
                        "prompt_tokens": self.info.prompt_tokens,
                        "limit": self.info.context_size,
                    }
                    yield ContextWindowSizeExceededError(step.message, **counts | step.details)
                case _:
                    yield step
        end = delta("", "content")
        end.finish_reason = "tool_calls" if next(call_indexes) else "stop"
        yield end
