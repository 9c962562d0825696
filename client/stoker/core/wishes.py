"""What a client has asked for and been given, all of which outlives a worker.

It belongs to the I/O thread.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker_protocol.defaults import Defaults
from stoker_protocol.messages import ReloadParams
from stoker_protocol.names import Spellings
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel, with_defaults
from stoker_protocol.recap import Recap
from stoker_protocol.results import ModelInfo


@dataclass
class Memory:
    """What `reset_chat` replaces. A call in flight keeps the old one, and so cannot undo that."""

    chat: list[Any] = field(default_factory=list)
    """What `generate` continues."""
    tokens: list[int] = field(default_factory=list)
    """The raw sequence."""


@dataclass
class Wishes:
    log_level: LogLevel | None = None
    catalogue: AppConfig | None = None
    options: dict[str, ChatOptions | None] = field(default_factory=dict)
    """What each model was last reloaded with."""
    spellings: Spellings = field(default_factory=Spellings)
    defaults: Defaults = field(default_factory=Defaults)
    loaded: ReloadParams | None = None
    """What a new worker loads at once: the pinned models and the latest. Others load on demand."""
    recap: Recap = field(init=False)
    memory: Memory = field(default_factory=Memory)

    def __post_init__(self) -> None:
        self.recap = Recap(self.spellings)

    def pin(
        self, name: str | None, *, embeds: bool = False
    ) -> Callable[[], tuple[str | None, ChatOptions]]:
        """Return what gives the model and options that `name` means now, whatever changes later.

        The default model is settled only once the reloads that are in flight have ended.
        """
        default, catalogue = self.defaults.model(embeds=embeds), self.catalogue
        settled: tuple[str | None, ChatOptions] | None = None

        def pinned() -> tuple[str | None, ChatOptions]:
            nonlocal settled
            model = name or default.name
            model, options = settled or (model, self._options_of(model))
            if name or not default.pending:
                settled = model, options
            if catalogue and catalogue is not self.catalogue:
                for entry in catalogue.model_list:
                    if entry.model_id == model and entry.is_alias:
                        return entry.source, with_defaults(options, entry.overrides)
            return model, options

        pinned()
        return pinned

    def is_same_model(self, one: str, other: str) -> bool:
        return self._identify(one) == self._identify(other)

    def note_loaded(self, options: ChatOptions, info: ModelInfo) -> None:
        self.options[name := info.model_id] = options
        self.spellings.learn(name, info.aliases)
        pinned = [each for each, was in self.loaded.models if was.pinned] if self.loaded else []
        self._keep([each for each in pinned if not self.is_same_model(each, name)] + [name])

    def note_unloaded(self, model: str | None) -> None:
        names = self.loaded.names if self.loaded else []
        self._keep([each for each in names if model and not self.is_same_model(each, model)])

    def reset(self, *, keep_stats: bool) -> None:
        self.memory = Memory()
        self.recap.reset(keep_stats=keep_stats)

    def _options_of(self, name: str | None) -> ChatOptions:
        if name and not self._is_id(name):
            name = self.spellings.resolve(name)
        return self.options.get(name or "") or ChatOptions()

    def _identify(self, name: str) -> str:
        return name if self._is_id(name) else self.spellings.identify(name)

    def _is_id(self, name: str) -> bool:
        entries = self.catalogue.model_list if self.catalogue else []
        return any(each.model_id == name != each.source for each in entries)

    def _keep(self, names: list[str]) -> None:
        self.loaded = ReloadParams(names, [self.options[each] for each in names]) if names else None
