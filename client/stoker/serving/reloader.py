"""Reloads the config file on SIGHUP, for `stoker serve` and `stoker gateway`."""

import signal
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from stoker.config import Config
from stoker.logs import log
from stoker_protocol.errors import ConfigError, StokerError

_RELOADABLE = ("models", "allow", "http.keys")


class ConfigReloader:
    """Passes the new config to its subscribers after SIGHUP. An invalid config changes nothing."""

    def __init__(
        self,
        read: Callable[[], Config],
        running: Config,
        used: Collection[str] = Config.__struct_fields__,
        on_signal: Callable[[], object] = lambda: None,
    ) -> None:
        """`used` names the top-level settings and tables that this process obeys."""
        self._read, self._running, self._used = read, running, used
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
            raise ConfigError(
                "It names no model, so it may be empty or half written. To drop every model,"
                " restart."
            )
        for subscriber in self.subscribers:
            subscriber(config)
        self._has_models = bool(config.models)
        log.info("The config is reloaded")
        changed = _needing_restart(self._running, config)
        if names := [name for name in changed if name.partition(".")[0] in self._used]:
            log.warning("These changed settings need a restart: %s", ", ".join(names))


def _needing_restart(old: Struct, new: Struct, table: str = "") -> Iterator[str]:
    """Yield the dotted name of each setting that differs and that a reload cannot apply."""
    for field in old.__struct_fields__:
        name, before, after = table + field, getattr(old, field), getattr(new, field)
        if isinstance(before, Struct):
            yield from _needing_restart(before, after, f"{name}.")
        elif before != after and name not in _RELOADABLE:
            yield name
