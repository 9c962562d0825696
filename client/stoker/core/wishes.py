"""What a client has asked for and been given, all of which outlives a worker.

It belongs to the I/O thread.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker_protocol.messages import ReloadParams
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel, with_defaults
from stoker_protocol.recap import Recap


@dataclass
class Wishes:
    log_level: LogLevel | None = None
    catalogue: AppConfig | None = None
    options: dict[str, ChatOptions | None] = field(default_factory=dict)
    """What each model was last reloaded with."""
    defaults: dict[bool, str] = field(default_factory=dict)
    """The last model reloaded, by whether it makes embeddings."""
    loaded: ReloadParams | None = None
    """What a new worker loads at once: the pinned models and the latest. Others load on demand."""
    recap: Recap = field(default_factory=Recap)
    chat: list[Any] = field(default_factory=list)
    """What `generate` continues."""
    tokens: list[int] = field(default_factory=list)
    """The raw sequence."""

    def pin(
        self, name: str | None, *, embeds: bool = False
    ) -> Callable[[], tuple[str | None, ChatOptions]]:
        """Return what gives the model and options that `name` means now, whatever changes later."""
        name, catalogue = name or self.defaults.get(embeds), self.catalogue
        options = self.options.get(name or "") or ChatOptions()

        def pinned() -> tuple[str | None, ChatOptions]:
            if catalogue and catalogue is not self.catalogue:
                for entry in catalogue.model_list:
                    if entry.model_id == name and entry.is_alias:
                        return entry.source, with_defaults(options, entry.overrides)
            return name, options

        return pinned

    def note_loaded(self, name: str, options: ChatOptions, *, embeds: bool) -> None:
        self.options[name], self.defaults[embeds] = options, name
        earlier = self.loaded.models if self.loaded else []
        self._keep([each for each, was in earlier if was.pinned and each != name] + [name])

    def note_unloaded(self, model: str | None) -> None:
        self._keep(
            [each for each in self.loaded.names if each != model] if self.loaded and model else []
        )

    def reset(self, *, keep_stats: bool) -> None:
        self.chat, self.tokens = [], []
        self.recap.reset(keep_stats=keep_stats)

    def _keep(self, names: list[str]) -> None:
        self.loaded = ReloadParams(names, [self.options[each] for each in names]) if names else None
