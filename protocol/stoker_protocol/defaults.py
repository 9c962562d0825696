"""Which model a request gets when it names none: that of the client's last `reload`.

The worker keeps this for each client. The Python client keeps its own, which outlives the worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker_protocol.errors import AbortedError, StokerError, error_named
from stoker_protocol.results import ModelInfo


@dataclass(eq=False)
class Attempt:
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

    def __init__(self, attempts: Sequence[Attempt], *, embeds: bool) -> None:
        self._attempts, self.embeds = tuple(attempts), embeds

    @property
    def attempt(self) -> Attempt | None:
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


class Defaults:
    """A client's reloads in the order that it sent them, without those that no longer matter."""

    def __init__(self) -> None:
        self._attempts: list[Attempt] = []

    def model(self, *, embeds: bool) -> DefaultModel:
        return DefaultModel(self._attempts, embeds=embeds)

    def begin(self, names: list[str]) -> Attempt:
        embedders = {each.loaded.get(True) for each in self._attempts}
        self._attempts.append(attempt := Attempt(names[-1], embedders.issuperset(names)))
        return attempt

    def succeed(self, attempt: Attempt, models: list[ModelInfo]) -> None:
        attempt.loaded = {each.model_type == "embedding": each.model_id for each in models}
        self._prune()

    def fail(self, attempt: Attempt, error: StokerError) -> None:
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
