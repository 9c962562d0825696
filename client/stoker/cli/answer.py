"""Shows one answer as it streams, and lets Ctrl-C stop it."""

import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import TextIO

from stoker import ChatCompletion, ChatCompletionChunk, Stream, Usage
from stoker.cli import terminal
from stoker.cli.progress import ProgressDisplay
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import Delta, FinishReason

Ask = Callable[..., Stream[ChatCompletionChunk]]
"""Starts a turn, given `on_progress`."""


@dataclass
class Ending:
    reason: FinishReason
    interrupted: bool
    """By Ctrl-C. Any other `abort` is the worker's owner's."""


@dataclass
class Presenter:
    stats: bool
    as_json: bool
    max_tokens: int | None

    def present(self, ask: Ask) -> Ending:
        fold, whole = ChunkAccumulator(), None
        with _Page() as page, _CtrlC() as ctrl_c:
            with ProgressDisplay() as display:
                stream = ask(on_progress=display.show)
                ctrl_c.calls(stream.interrupt)
                first = next(stream)
            with stream:
                for chunk in chain([first], stream):
                    whole = fold.add(chunk)
                    if not self.as_json:
                        page.add(chunk.choices[0].delta)
        assert isinstance(whole, ChatCompletion)
        if self.as_json:
            terminal.say_json(whole)
        reason = whole.choices[0].finish_reason
        if reason == "length" and whole.usage.completion_tokens != self.max_tokens:
            terminal.warn("The answer ends here, as it has reached the context's or model's limit.")
        if self.stats:
            terminal.note(_stats(whole.usage))
        return Ending(reason, ctrl_c.pressed)


class _Page:
    """Keeps reasoning apart from the answer, and leaves no line open, however the answer ends."""

    def __init__(self) -> None:
        self._aside = sys.stdout if sys.stdout.isatty() else sys.stderr
        self._open_line: TextIO | None = None
        self._thinking = False

    def add(self, delta: Delta) -> None:
        if delta.reasoning_content:
            if not self._thinking:
                self._mark("Thinking...\n", thinking=True)
            self._write(delta.reasoning_content, self._aside)
        if delta.content:
            if self._thinking:
                self._mark("...done thinking.\n\n", thinking=False)
            self._write(delta.content, sys.stdout)

    def _mark(self, text: str, *, thinking: bool) -> None:
        """Without colour, these words are all that sets reasoning apart."""
        self._end_line()
        terminal.write(text, self._aside, dim=True)
        self._thinking = thinking

    def _write(self, text: str, stream: TextIO) -> None:
        terminal.write(text, stream, dim=self._thinking)
        self._open_line = None if text.endswith("\n") else stream

    def _end_line(self) -> None:
        if self._open_line:
            self._write("\n", self._open_line)

    def __enter__(self) -> "_Page":
        return self

    def __exit__(self, *_: object) -> None:
        self._end_line()


class _CtrlC:
    """The first press ends the answer in good order. A second is an ordinary interrupt."""

    pressed = False

    def calls(self, stop: Callable[[], None]) -> None:
        def on_press(*_: object) -> None:
            self.pressed = True
            signal.signal(signal.SIGINT, self._usual)
            stop()

        signal.signal(signal.SIGINT, on_press)

    def __enter__(self) -> "_CtrlC":
        self._usual = signal.getsignal(signal.SIGINT)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._usual)


def _stats(usage: Usage) -> str:
    timings, cached = usage.extra, usage.prompt_tokens_details.cached_tokens
    prompt = f"{terminal.counted(usage.prompt_tokens, 'token')} ({cached} cached)"
    answer = terminal.counted(usage.completion_tokens, "token")
    return terminal.columns(
        [
            ("prompt", f"{prompt}, {timings.prefill_tokens_per_s:.1f} tokens/s"),
            ("answer", f"{answer}, {timings.decode_tokens_per_s:.1f} tokens/s"),
            ("first token", f"{timings.time_to_first_token_s:.2f} s"),
            ("total", f"{timings.e2e_latency_s:.2f} s"),
        ]
    )
