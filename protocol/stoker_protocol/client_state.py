"""Which model a request gets when it names none: that of the client's last `reload`.

The worker keeps this for each client. The Python client keeps its own, which outlives the worker.

One client's latest answer and its speeds, for `getMessage` and `runtimeStatsText`.

The worker keeps one for each client. The Python client keeps its own, which outlives the worker.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker_protocol.completions import ChatChunkChoice, ChatCompletion, Chunk, Usage
from stoker_protocol.errors import AbortedError, InvalidRequestError, StokerError, error_named
from stoker_protocol.model_names import ModelAliases
from stoker_protocol.results import ModelInfo


@dataclass(eq=False)
class ReloadAttempt:
    """One `reload`. It is pending until it has loaded or failed."""

    last_name: str
    only_embedders: bool
    """Whether that is known beforehand. Otherwise a model's type is known once it has loaded."""
    loaded: dict[bool, str] = field(default_factory=dict)
    """Its last model of each type, by whether that makes embeddings."""
    error: StokerError | None = None

    @property
    def pending(self) -> bool:
        return not self.loaded and self.error is None


class DefaultModel:
    """The default for one request. Only the reloads that were sent before the request count."""

    def __init__(self, attempts: Sequence[ReloadAttempt], *, embeds: bool) -> None:
        self._attempts, self.embeds = tuple(attempts), embeds

    @property
    def attempt(self) -> ReloadAttempt | None:
        """The reload that decides it.

        A failed model's type is unknown. It counts as a chat model until another has loaded, and
        as an embedding model until any model has.
        """
        recovered = False
        for each in reversed(self._attempts):
            if each.loaded:
                if self.embeds in each.loaded:
                    return each
                recovered = True
            elif self.embeds if each.only_embedders else not (self.embeds and recovered):
                return each
        return None

    @property
    def pending(self) -> bool:
        return self.attempt is not None and self.attempt.pending

    @property
    def name(self) -> str | None:
        """Until that reload has succeeded, this is the model that it asked for."""
        attempt = self.attempt
        return attempt.loaded.get(self.embeds, attempt.last_name) if attempt else None

    @property
    def error(self) -> StokerError | None:
        if not (cause := self.attempt and self.attempt.error):
            return None
        message = f"No model is named, and the last `reload` failed: {cause.message}"
        return error_named(type(cause).__name__, message, cause.details)


class ReloadHistory:
    """A client's reloads in the order that it sent them, without those that no longer matter."""

    def __init__(self) -> None:
        self._attempts: list[ReloadAttempt] = []

    def model(self, *, embeds: bool) -> DefaultModel:
        return DefaultModel(self._attempts, embeds=embeds)

    def begin(self, names: list[str]) -> ReloadAttempt:
        embedders = {each.loaded.get(True) for each in self._attempts}
        self._attempts.append(attempt := ReloadAttempt(names[-1], embedders.issuperset(names)))
        return attempt

    def succeed(self, attempt: ReloadAttempt, models: list[ModelInfo]) -> None:
        attempt.loaded = {each.model_type == "embedding": each.model_id for each in models}
        self._prune()

    def fail(self, attempt: ReloadAttempt, error: StokerError) -> None:
        """A reload that was cancelled fails only the requests that were waiting for it."""
        if attempt.pending:
            # The copy has no traceback, which would keep the request in memory.
            attempt.error = error_named(type(error).__name__, error.message, error.details)
            self._prune()

    def _prune(self) -> None:
        attempts = [each for each in self._attempts if not isinstance(each.error, AbortedError)]
        ended = [each for each in attempts if not each.pending]
        loaded = [each for each in ended if each.loaded]
        deciding = {
            DefaultModel(among, embeds=embeds).attempt
            for among in (ended, loaded)
            for embeds in (False, True)
        }
        self._attempts = [each for each in attempts if each.pending or each in deciding]


_MOST_NAMES = 64


@dataclass
class _TokenRate:
    tokens: int = 0
    seconds: float = 0.0

    def add(self, tokens: int, per_second: float) -> None:
        if per_second:
            self.tokens += tokens
            self.seconds += tokens / per_second

    @classmethod
    def total(cls, rates: list["_TokenRate"]) -> "_TokenRate":
        return cls(sum(each.tokens for each in rates), sum(each.seconds for each in rates))

    def __str__(self) -> str:
        return f"{self.tokens / self.seconds if self.seconds else 0:.4f} tokens/sec"


@dataclass
class _AnswerRecord:
    texts: list[str] = field(default_factory=list)
    prefill: _TokenRate = field(default_factory=_TokenRate)
    decoding: _TokenRate = field(default_factory=_TokenRate)

    def count(self, usage: Usage) -> None:
        computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
        self.prefill.add(computed, usage.extra.prefill_tokens_per_s)
        self.decoding.add(usage.completion_tokens, usage.extra.decode_tokens_per_s)


class LastAnswers:
    def __init__(self, model_aliases: ModelAliases) -> None:
        self._model_aliases = model_aliases
        self._records: dict[str | None, _AnswerRecord] = {}
        """By the model's name as it was given, the latest last. None is for all of them."""

    def track(self, model: str | None) -> Callable[[Chunk], None]:
        """Begin a new answer, and return what takes its chunks."""
        texts: list[str] = []
        records = {name: self._records.get(name, _AnswerRecord()) for name in (model, None)}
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
        prefill = _TokenRate.total([each.prefill for each in records])
        return (
            f"prefill: {prefill}, decoding: {_TokenRate.total([each.decoding for each in records])}"
        )

    def reset(self, *, keep_stats: bool) -> None:
        """An answer in flight keeps the old records, so nothing of it shows afterwards."""
        kept = self._records.items() if keep_stats else ()
        self._records = {
            name: _AnswerRecord([], each.prefill, each.decoding) for name, each in kept
        }

    def _records_of(self, model: str | None) -> list[_AnswerRecord]:
        def identify(name: str | None) -> str | None:
            return name and self._model_aliases.identify(name)

        key = identify(model)
        return [each for name, each in self._records.items() if identify(name) == key]


@dataclass
class ConversationState:
    """The chat that `generate` continues, and the raw sequence of `forwardTokensAndSample`.

    `resetChat` replaces this object. A request in flight keeps the old one, so its result cannot
    undo the reset.
    """

    messages: list[Any] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)

    def build_request(self, given: object, config: Mapping[str, Any]) -> dict[str, Any]:
        """A string continues the chat, whereas messages or a whole request replace it."""
        if isinstance(given, str):
            given = [*self.messages, {"role": "user", "content": given}]
        request = {**(given if isinstance(given, dict) else {"messages": given}), **config}
        if request.get("n") not in (None, 1):
            raise InvalidRequestError("`generate` returns one text, so `n` must be 1", param="n")
        return request

    def record_answer(self, request: dict[str, Any], answer: ChatCompletion) -> str:
        """Make the request's messages and their answer the chat, and return the answer's text."""
        text = answer.choices[0].message.content or ""
        self.messages = [*request["messages"], {"role": "assistant", "content": text}]
        return text
