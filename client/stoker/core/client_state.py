"""What a client has asked for and been given, all of which outlives a worker.

It belongs to the I/O thread.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_protocol.client_state import ConversationState, LastAnswers, ReloadHistory
from stoker_protocol.messages import ReloadParams
from stoker_protocol.model_names import ModelAliases
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel, with_defaults
from stoker_protocol.results import ModelInfo


@dataclass
class ClientState:
    log_level: LogLevel | None = None
    catalogue: AppConfig | None = None
    options: dict[str, ChatOptions | None] = field(default_factory=dict)
    """What each model was last reloaded with."""
    model_aliases: ModelAliases = field(default_factory=ModelAliases)
    reloads: ReloadHistory = field(default_factory=ReloadHistory)
    loaded: ReloadParams | None = None
    """What a new worker loads at once: the pinned models and the latest. Others load on demand."""
    last_answers: LastAnswers = field(init=False)
    conversation: ConversationState = field(default_factory=ConversationState)

    def __post_init__(self) -> None:
        self.last_answers = LastAnswers(self.model_aliases)

    def pin(
        self, name: str | None, *, embeds: bool = False
    ) -> Callable[[], tuple[str | None, ChatOptions]]:
        """Return what gives the model and options that `name` means now, whatever changes later.

        The default model is settled only once the reloads that are in flight have ended.
        """
        default, catalogue = self.reloads.model(embeds=embeds), self.catalogue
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
        self.model_aliases.learn(name, info.aliases)
        pinned = [each for each, was in self.loaded.models if was.pinned] if self.loaded else []
        self._keep([each for each in pinned if not self.is_same_model(each, name)] + [name])

    def note_unloaded(self, model: str | None) -> None:
        names = self.loaded.names if self.loaded else []
        self._keep([each for each in names if model and not self.is_same_model(each, model)])

    def reset(self, *, keep_stats: bool) -> None:
        self.conversation = ConversationState()
        self.last_answers.reset(keep_stats=keep_stats)

    def _options_of(self, name: str | None) -> ChatOptions:
        if name and not self._is_id(name):
            name = self.model_aliases.resolve(name)
        return self.options.get(name or "") or ChatOptions()

    def _identify(self, name: str) -> str:
        return name if self._is_id(name) else self.model_aliases.identify(name)

    def _is_id(self, name: str) -> bool:
        entries = self.catalogue.model_list if self.catalogue else []
        return any(each.model_id == name != each.source for each in entries)

    def _keep(self, names: list[str]) -> None:
        self.loaded = ReloadParams(names, [self.options[each] for each in names]) if names else None
