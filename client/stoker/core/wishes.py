"""What a client has asked for, and tells each new worker. It belongs to the I/O thread."""

from dataclasses import dataclass, field

from stoker_protocol.messages import ReloadParams
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel


@dataclass
class Wishes:
    log_level: LogLevel | None = None
    catalogue: AppConfig | None = None
    options: dict[str, ChatOptions | None] = field(default_factory=dict)
    """What each model was last reloaded with."""
    default_model: str | None = None
    loaded: ReloadParams | None = None
    """The default model, until it is unloaded."""

    def note_loaded(self, params: ReloadParams) -> None:
        self.options[params.model_id] = params.chat_opts
        self.default_model = params.model_id
        self.loaded = params

    def note_unloaded(self, model: str | None) -> None:
        if model in (None, self.default_model):
            self.loaded = None
