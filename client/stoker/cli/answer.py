"""Prints one answer as it streams, and lets Ctrl-C stop it."""

import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Self, TextIO

from stoker import ChatCompletion, ChatCompletionChunk, Stream, Usage
from stoker.cli import terminal
from stoker.cli.progress import ProgressDisplay
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import Delta, FinishReason

StartStream = Callable[..., Stream[ChatCompletionChunk]]
"""Starts an answer. It takes the keyword `on_progress`."""


@dataclass
class AnswerEnding:
    """How a printed answer ended."""

    finish_reason: FinishReason
    interrupted: bool
    """Whether the user pressed Ctrl-C. Any other "abort" came from the worker's owner."""


@dataclass
class AnswerPrinter:
    """Prints answers as streamed text or as JSON, with optional statistics."""

    show_stats: bool
    as_json: bool
    max_tokens: int | None

    def print(self, start_stream: StartStream) -> AnswerEnding:
        accumulator, completion = ChunkAccumulator(), None
        with _DeltaWriter() as writer, _CtrlCHandler() as ctrl_c:
            with ProgressDisplay() as display:
                stream = start_stream(on_progress=display.show)
                ctrl_c.install(stream.interrupt)
                first = next(stream)
            with stream:
                for chunk in chain([first], stream):
                    completion = accumulator.add(chunk)
                    if not self.as_json:
                        writer.add(chunk.choices[0].delta)
        assert isinstance(completion, ChatCompletion)
        if self.as_json:
            terminal.print_json(completion)
        reason = completion.choices[0].finish_reason
        if reason == "length" and completion.usage.completion_tokens != self.max_tokens:
            terminal.print_warning(
                "The answer ends here, as it has reached the context's or model's limit."
            )
        if self.show_stats:
            terminal.print_note(_format_stats(completion.usage))
        return AnswerEnding(reason, ctrl_c.pressed)


class _DeltaWriter:
    """Writes reasoning apart from the answer, and ends the last line however the answer ends."""

    def __init__(self) -> None:
        self._reasoning_stream = sys.stdout if sys.stdout.isatty() else sys.stderr
        self._stream_with_open_line: TextIO | None = None
        self._in_reasoning = False

    def add(self, delta: Delta) -> None:
        if delta.reasoning_content:
            if not self._in_reasoning:
                self._switch("Thinking...\n", reasoning=True)
            self._write(delta.reasoning_content, self._reasoning_stream)
        if delta.content:
            if self._in_reasoning:
                self._switch("...done thinking.\n\n", reasoning=False)
            self._write(delta.content, sys.stdout)

    def _switch(self, marker: str, *, reasoning: bool) -> None:
        """Mark the start or end of reasoning in words, since colour may be off."""
        self._end_line()
        terminal.write(marker, self._reasoning_stream, dim=True)
        self._in_reasoning = reasoning

    def _write(self, text: str, stream: TextIO) -> None:
        terminal.write(text, stream, dim=self._in_reasoning)
        self._stream_with_open_line = None if text.endswith("\n") else stream

    def _end_line(self) -> None:
        if self._stream_with_open_line:
            self._write("\n", self._stream_with_open_line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_line()


class _CtrlCHandler:
    """Makes the first Ctrl-C stop the answer cleanly. A second one raises KeyboardInterrupt."""

    pressed = False

    def install(self, stop_answer: Callable[[], None]) -> None:
        def on_press(*_: object) -> None:
            self.pressed = True
            signal.signal(signal.SIGINT, self._original)
            stop_answer()

        signal.signal(signal.SIGINT, on_press)

    def __enter__(self) -> Self:
        self._original = signal.getsignal(signal.SIGINT)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._original)


def _format_stats(usage: Usage) -> str:
    timings, cached = usage.extra, usage.prompt_tokens_details.cached_tokens
    prompt = f"{terminal.format_count(usage.prompt_tokens, 'token')} ({cached} cached)"
    answer = terminal.format_count(usage.completion_tokens, "token")
    return terminal.format_table(
        [
            ("prompt", f"{prompt}, {timings.prefill_tokens_per_s:.1f} tokens/s"),
            ("answer", f"{answer}, {timings.decode_tokens_per_s:.1f} tokens/s"),
            ("first token", f"{timings.time_to_first_token_s:.2f} s"),
            ("total", f"{timings.e2e_latency_s:.2f} s"),
        ]
    )
