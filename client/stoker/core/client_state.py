"""The state that a client keeps so that it survives a worker restart. The I/O thread owns it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_protocol.client_state import ConversationState, LastAnswers, ModelKind, ReloadHistory
from stoker_protocol.messages import ReloadParams
from stoker_protocol.model_names import ModelAliases
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel, with_defaults
from stoker_protocol.results import ModelInfo


@dataclass
class ClientState:
    """A client's settings, models, latest answers and built-in chat."""

    log_level: LogLevel | None = None
    catalogue: AppConfig | None = None
    options: dict[str, ChatOptions | None] = field(default_factory=dict)
    """The options of each model's last `reload`."""
    model_aliases: ModelAliases = field(default_factory=ModelAliases)
    reloads: ReloadHistory = field(default_factory=ReloadHistory)
    loaded: ReloadParams | None = None
    """The models to restore on a new worker: the pinned ones and the latest one."""
    last_answers: LastAnswers = field(init=False)
    conversation: ConversationState = field(default_factory=ConversationState)

    def __post_init__(self) -> None:
        self.last_answers = LastAnswers(self.model_aliases)

    def bind_model(
        self, name: str | None, kind: ModelKind = "chat"
    ) -> Callable[[], tuple[str | None, ChatOptions]]:
        """Return a function that gives the model and options that `name` refers to now.

        Later reloads and catalogue changes do not affect its result. The exception is the default
        model, which is fixed only once the reloads already in flight have ended.
        """
        default, catalogue = self.reloads.model(kind), self.catalogue
        bound: tuple[str | None, ChatOptions] | None = None

        def resolve() -> tuple[str | None, ChatOptions]:
            nonlocal bound
            model = name or default.name
            model, options = bound or (model, self._options_of(model))
            if name or not default.pending:
                bound = model, options
            if catalogue and catalogue is not self.catalogue:
                for entry in catalogue.model_list:
                    if entry.model_id == model and entry.is_alias:
                        return entry.source, with_defaults(options, entry.overrides)
            return model, options

        resolve()
        return resolve

    def is_same_model(self, one: str, other: str) -> bool:
        return self._identify(one) == self._identify(other)

    def record_loaded(self, options: ChatOptions, info: ModelInfo) -> None:
        self.options[name := info.model_id] = options
        self.model_aliases.learn(name, info.aliases)
        models = self.loaded.models if self.loaded else []
        pinned = [each for each, its_options in models if its_options.pinned]
        self._set_loaded([each for each in pinned if not self.is_same_model(each, name)] + [name])

    def record_unloaded(self, model: str | None) -> None:
        names = self.loaded.names if self.loaded else []
        self._set_loaded([each for each in names if model and not self.is_same_model(each, model)])

    def reset(self, *, keep_stats: bool) -> None:
        self.conversation = ConversationState()
        self.last_answers.reset(keep_stats=keep_stats)

    def _options_of(self, name: str | None) -> ChatOptions:
        if name and not self._is_catalogue_id(name):
            name = self.model_aliases.resolve(name)
        return self.options.get(name or "") or ChatOptions()

    def _identify(self, name: str) -> str:
        return name if self._is_catalogue_id(name) else self.model_aliases.identify(name)

    def _is_catalogue_id(self, name: str) -> bool:
        entries = self.catalogue.model_list if self.catalogue else []
        return any(each.model_id == name != each.source for each in entries)

    def _set_loaded(self, names: list[str]) -> None:
        self.loaded = ReloadParams(names, [self.options[each] for each in names]) if names else None
