"""Reloads the config file on SIGHUP, for `stoker serve` and `stoker gateway`."""

import signal
from collections.abc import Callable, Collection

from stoker.config.file import Config
from stoker.core.logs import log
from stoker_protocol.errors import ConfigError, StokerError
from stoker_protocol.settings import NO_MODEL_LEFT, changed_settings

_RELOADABLE = ("models", "allow", "operators", "http.keys")


class ConfigReloader:
    """Passes the new config to its subscribers after SIGHUP. An invalid config changes nothing."""

    def __init__(
        self,
        read: Callable[[], Config],
        running: Config,
        used: Collection[str] = Config.__struct_fields__,
        on_signal: Callable[[], object] = lambda: None,
        handed_over: Collection[str] = (),
    ) -> None:
        """`used` names the top-level settings and tables that this process reads.

        `handed_over` names the settings and tables that a new worker applies without a restart.
        """
        self._read, self._running, self._used = read, running, used
        self._reloadable = {*_RELOADABLE, *handed_over}
        self._has_models = bool(running.models)
        self._requested = False
        self.subscribers: list[Callable[[Config], None]] = []

        def request(*_: object) -> None:
            self._requested = True
            on_signal()

        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, request)

    def reload_if_requested(self) -> None:
        """The main loop calls this, because a signal handler can interrupt any other code."""
        if self._requested:
            self._requested = False
            try:
                self._apply(self._read())
            except (StokerError, OSError) as error:
                log.error("The config is not reloaded, so keys and models are unchanged: %s", error)

    def _apply(self, config: Config) -> None:
        if self._has_models and not config.models:
            raise ConfigError(NO_MODEL_LEFT)
        for subscriber in self.subscribers:
            subscriber(config)
        self._has_models = bool(config.models)
        log.info("The config is reloaded")
        if names := [*filter(self._needs_restart, changed_settings(self._running, config))]:
            log.warning("These changed settings need a restart: %s", ", ".join(names))

    def _needs_restart(self, name: str) -> bool:
        table = name.partition(".")[0]
        return table in self._used and not {name, table} & self._reloadable
