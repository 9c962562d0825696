"""The state that is kept for each client: its default models, latest answers and built-in chat.

The worker keeps one copy for each client. The Python client keeps its own copy, which survives a
worker restart.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from stoker_protocol.completions import ChatChunkChoice, ChatCompletion, Chunk, Usage
from stoker_protocol.errors import AbortedError, InvalidRequestError, StokerError, error_named
from stoker_protocol.messages import EmbeddingParams, RerankParams
from stoker_protocol.model_names import ModelAliases
from stoker_protocol.results import ModelInfo

ModelKind = Literal["chat", "embedding", "reranker"]
"""A client has one default model of each kind."""
MODEL_KINDS: tuple[ModelKind, ...] = get_args(ModelKind)


def kind_of(model: ModelInfo) -> ModelKind:
    return "chat" if model.model_type == "LLM" or model.model_type == "VLM" else model.model_type


def kind_needed_by(params: object) -> ModelKind:
    if isinstance(params, RerankParams):
        return "reranker"
    return "embedding" if isinstance(params, EmbeddingParams) else "chat"


@dataclass(eq=False)
class ReloadAttempt:
    """One `reload`. It is pending until it has loaded or failed."""

    last_name: str
    known_kinds: set[ModelKind] | None
    """Its models' kinds, if earlier reloads showed that none of them is a chat model."""
    loaded: dict[ModelKind, str] = field(default_factory=dict)
    """The last model of each kind that it loaded."""
    error: StokerError | None = None

    @property
    def pending(self) -> bool:
        return not self.loaded and self.error is None


class DefaultModel:
    """The model for a request that names none, chosen from the reloads sent before the request."""

    def __init__(self, attempts: Sequence[ReloadAttempt], kind: ModelKind) -> None:
        self._attempts, self.kind = tuple(attempts), kind

    @property
    def attempt(self) -> ReloadAttempt | None:
        """The latest reload that determines this default.

        A model's type is unknown until it has loaded. So a pending or failed reload determines the
        chat default until a later chat model loads, and the other defaults until any later model
        loads.
        """
        later_one_loaded = False
        for each in reversed(self._attempts):
            if each.loaded:
                if self.kind in each.loaded:
                    return each
                later_one_loaded = True
            elif (
                self.kind in each.known_kinds
                if each.known_kinds
                else self.kind == "chat" or not later_one_loaded
            ):
                return each
        return None

    @property
    def pending(self) -> bool:
        return self.attempt is not None and self.attempt.pending

    @property
    def name(self) -> str | None:
        """The model's name. Until the reload succeeds, it is the last name in that reload."""
        attempt = self.attempt
        return attempt.loaded.get(self.kind, attempt.last_name) if attempt else None

    @property
    def error(self) -> StokerError | None:
        if not (cause := self.attempt and self.attempt.error):
            return None
        message = f"No model is named, and the last `reload` failed: {cause.message}"
        return error_named(type(cause).__name__, message, cause.details)


class ReloadHistory:
    """A client's reloads in the order sent. Only those that can determine a default are kept."""

    def __init__(self) -> None:
        self._attempts: list[ReloadAttempt] = []

    def model(self, kind: ModelKind) -> DefaultModel:
        return DefaultModel(self._attempts, kind)

    def begin(self, names: list[str]) -> ReloadAttempt:
        loaded = (pair for each in self._attempts for pair in each.loaded.items())
        kinds: dict[str, ModelKind] = {name: kind for kind, name in loaded if kind != "chat"}
        known_kinds = {kinds[name] for name in names} if kinds.keys() >= {*names} else None
        self._attempts.append(attempt := ReloadAttempt(names[-1], known_kinds))
        return attempt

    def succeed(self, attempt: ReloadAttempt, models: list[ModelInfo]) -> None:
        attempt.loaded = {kind_of(each): each.model_id for each in models}
        self._prune()

    def fail(self, attempt: ReloadAttempt, error: StokerError) -> None:
        """Record a failure. A cancelled reload fails only the requests already waiting for it."""
        if attempt.pending:
            # Store a copy, because the traceback would keep the request in memory.
            attempt.error = error_named(type(error).__name__, error.message, error.details)
            self._prune()

    def _prune(self) -> None:
        attempts = [each for each in self._attempts if not isinstance(each.error, AbortedError)]
        ended = [each for each in attempts if not each.pending]
        loaded = [each for each in ended if each.loaded]
        relevant = {
            DefaultModel(candidates, kind).attempt
            for candidates in (ended, loaded)
            for kind in MODEL_KINDS
        }
        self._attempts = [each for each in attempts if each.pending or each in relevant]


_MAX_TRACKED_MODELS = 64


@dataclass
class _TokenRate:
    """A token count and the time that those tokens took."""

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
    """One model's latest answer, and its prefill and decoding speeds over all answers."""

    texts: list[str] = field(default_factory=list)
    prefill: _TokenRate = field(default_factory=_TokenRate)
    decoding: _TokenRate = field(default_factory=_TokenRate)

    def add_usage(self, usage: Usage) -> None:
        computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
        self.prefill.add(computed, usage.extra.prefill_tokens_per_s)
        self.decoding.add(usage.completion_tokens, usage.extra.decode_tokens_per_s)


class LastAnswers:
    """A client's latest answers and speeds, for `getMessage` and `runtimeStatsText`."""

    def __init__(self, model_aliases: ModelAliases) -> None:
        self._model_aliases = model_aliases
        self._records: dict[str | None, _AnswerRecord] = {}
        """Records by model name as given, newest last. The key None covers all models."""

    def track(self, model: str | None) -> Callable[[Chunk], None]:
        """Start recording a new answer, and return the function to call with each chunk."""
        texts: list[str] = []
        records = {name: self._records.get(name, _AnswerRecord()) for name in (model, None)}
        others = [each for each in self._records.items() if each[0] not in records]
        self._records = dict(others[-_MAX_TRACKED_MODELS:]) | records
        for record in records.values():
            record.texts = texts

        def add(chunk: Chunk) -> None:
            for choice in chunk.choices:
                text = choice.delta.content if isinstance(choice, ChatChunkChoice) else choice.text
                if text and choice.index == 0:
                    texts.append(text)
            if chunk.usage:
                for record in records.values():
                    record.add_usage(chunk.usage)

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
        """Replace the records. An answer in flight keeps the old ones, so its text is not seen."""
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
        """Return `generate`'s request. A string continues the chat. Other input replaces it."""
        if isinstance(given, str):
            given = [*self.messages, {"role": "user", "content": given}]
        request = {**(given if isinstance(given, dict) else {"messages": given}), **config}
        if request.get("n") not in (None, 1):
            raise InvalidRequestError("`generate` returns one text, so `n` must be 1", param="n")
        return request

    def record_answer(self, request: dict[str, Any], answer: ChatCompletion) -> str:
        """Store the request's messages and the answer as the chat, and return the answer's text."""
        text = answer.choices[0].message.content or ""
        self.messages = [*request["messages"], {"role": "assistant", "content": text}]
        return text
