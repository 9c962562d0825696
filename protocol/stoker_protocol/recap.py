"""One client's latest answer and its speeds, for `getMessage` and `runtimeStatsText`.

The worker keeps one for each client. The Python client keeps its own, which outlives the worker.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_protocol.completions import ChatChunkChoice, Chunk, Usage


@dataclass
class _Rate:
    tokens: int = 0
    seconds: float = 0.0

    def add(self, tokens: int, per_second: float) -> None:
        if per_second:
            self.tokens += tokens
            self.seconds += tokens / per_second

    def __str__(self) -> str:
        return f"{self.tokens / self.seconds if self.seconds else 0:.4f} tokens/sec"


@dataclass
class _Record:
    texts: list[str] = field(default_factory=list)
    prefill: _Rate = field(default_factory=_Rate)
    decoding: _Rate = field(default_factory=_Rate)

    def count(self, usage: Usage) -> None:
        computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
        self.prefill.add(computed, usage.extra.prefill_tokens_per_s)
        self.decoding.add(usage.completion_tokens, usage.extra.decode_tokens_per_s)


class Recap:
    def __init__(self) -> None:
        self._records: dict[str | None, _Record] = {}
        """By model. None is for all of them."""

    def follow(self, model: str | None) -> Callable[[Chunk], None]:
        """Begin a new answer, and return what takes its chunks."""
        texts: list[str] = []
        records = [self._records.setdefault(each, _Record()) for each in {model, None}]
        for record in records:
            record.texts = texts

        def add(chunk: Chunk) -> None:
            for choice in chunk.choices:
                text = choice.delta.content if isinstance(choice, ChatChunkChoice) else choice.text
                if text and choice.index == 0:
                    texts.append(text)
            if chunk.usage:
                for record in records:
                    record.count(chunk.usage)

        return add

    def message(self, model: str | None) -> str:
        return "".join(self._records.get(model, _Record()).texts)

    def stats(self, model: str | None) -> str:
        record = self._records.get(model, _Record())
        return f"prefill: {record.prefill}, decoding: {record.decoding}"

    def reset(self, *, keep_stats: bool) -> None:
        for record in self._records.values():
            record.texts = []
            if not keep_stats:
                record.prefill, record.decoding = _Rate(), _Rate()
