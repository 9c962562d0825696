"""One client's latest answer and its speeds, for `getMessage` and `runtimeStatsText`.

The worker keeps one for each client. The Python client keeps its own, which outlives the worker.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_protocol.completions import ChatChunkChoice, Chunk, Usage
from stoker_protocol.names import Spellings

_MOST_NAMES = 64


@dataclass
class _Rate:
    tokens: int = 0
    seconds: float = 0.0

    def add(self, tokens: int, per_second: float) -> None:
        if per_second:
            self.tokens += tokens
            self.seconds += tokens / per_second

    @classmethod
    def total(cls, rates: list["_Rate"]) -> "_Rate":
        return cls(sum(each.tokens for each in rates), sum(each.seconds for each in rates))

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
    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._records: dict[str | None, _Record] = {}
        """By the model's name as it was given, the latest last. None is for all of them."""

    def follow(self, model: str | None) -> Callable[[Chunk], None]:
        """Begin a new answer, and return what takes its chunks."""
        texts: list[str] = []
        records = {name: self._records.get(name, _Record()) for name in (model, None)}
        others = [each for each in self._records.items() if each[0] not in records]
        self._records = dict(others[-_MOST_NAMES:]) | records
        for record in records.values():
            record.texts = texts

        def add(chunk: Chunk) -> None:
            for choice in chunk.choices:
                text = choice.delta.content if isinstance(choice, ChatChunkChoice) else choice.text
                if text and choice.index == 0:
                    texts.append(text)
            if chunk.usage:
                for record in records.values():
                    record.count(chunk.usage)

        return add

    def message(self, model: str | None) -> str:
        records = self._records_of(model)
        return "".join(records[-1].texts) if records else ""

    def stats(self, model: str | None) -> str:
        records = self._records_of(model)
        prefill = _Rate.total([each.prefill for each in records])
        return f"prefill: {prefill}, decoding: {_Rate.total([each.decoding for each in records])}"

    def reset(self, *, keep_stats: bool) -> None:
        """An answer in flight keeps the old records, so nothing of it shows afterwards."""
        kept = self._records.items() if keep_stats else ()
        self._records = {name: _Record([], each.prefill, each.decoding) for name, each in kept}

    def _records_of(self, model: str | None) -> list[_Record]:
        def identify(name: str | None) -> str | None:
            return name and self._spellings.identify(name)

        key = identify(model)
        return [each for name, each in self._records.items() if identify(name) == key]
