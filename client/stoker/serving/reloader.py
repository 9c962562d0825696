"""What SIGHUP does."""

import signal
from collections.abc import Callable, Collection

from stoker.config import Config
from stoker.logs import log
from stoker_protocol.errors import ConfigError, StokerError
from stoker_protocol.settings import NO_MODEL_LEFT, changed_settings

_RELOADABLE = ("models", "allow", "http.keys")


class Reloader:
    """Reads the config again after SIGHUP. One that is at fault changes nothing."""

    def __init__(
        self,
        read: Callable[[], Config],
        running: Config,
        used: Collection[str] = Config.__struct_fields__,
    ) -> None:
        """`used` are the top-level settings and tables that this process obeys."""
        self._read, self._running, self._used = read, running, used
        self._has_models = bool(running.models)
        self._asked = False
        self.appliers: list[Callable[[Config], None]] = []
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_asked", True))

    def tick(self) -> None:
        if self._asked:
            self._asked = False
            try:
                self._apply(self._read())
            except (StokerError, OSError) as error:
                log.error("The config is not reloaded, so keys and models are unchanged: %s", error)

    def _apply(self, config: Config) -> None:
        if self._has_models and not config.models:
            raise ConfigError(NO_MODEL_LEFT)
        for apply in self.appliers:
            apply(config)
        self._has_models = bool(config.models)
        log.info("The config is reloaded")
        changed = (n for n in changed_settings(self._running, config) if n not in _RELOADABLE)
        if names := [name for name in changed if name.partition(".")[0] in self._used]:
            log.warning("These changed settings need a restart: %s", ", ".join(names))
