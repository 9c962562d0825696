"""What a client has asked for, and tells each new worker. It belongs to the I/O thread."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_protocol.messages import ReloadParams
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel, with_defaults


@dataclass
class Wishes:
    log_level: LogLevel | None = None
    catalogue: AppConfig | None = None
    options: dict[str, ChatOptions | None] = field(default_factory=dict)
    """What each model was last reloaded with."""
    default_model: str | None = None
    loaded: ReloadParams | None = None
    """The default model, until it is unloaded."""

    def pin(self, name: str | None) -> Callable[[], tuple[str | None, ChatOptions]]:
        """Return what gives the model and options that `name` means now, whatever changes later."""
        name, catalogue = name or self.default_model, self.catalogue
        options = self.options.get(name or "") or ChatOptions()

        def pinned() -> tuple[str | None, ChatOptions]:
            if catalogue and catalogue is not self.catalogue:
                for entry in catalogue.model_list:
                    if entry.model_id == name:
                        return entry.model, with_defaults(options, entry.overrides)
            return name, options

        return pinned

    def note_loaded(self, params: ReloadParams) -> None:
        self.options[params.model_id] = params.chat_opts
        self.default_model = params.model_id
        self.loaded = params

    def note_unloaded(self, model: str | None) -> None:
        if model in (None, self.default_model):
            self.loaded = None
