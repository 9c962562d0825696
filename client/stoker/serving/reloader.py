"""What SIGHUP does."""

import signal
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from stoker.config import Config
from stoker.logs import log
from stoker_protocol.errors import ConfigError, StokerError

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
            raise ConfigError(
                "It names no model, so it may be empty or half written. To drop every model,"
                " restart."
            )
        for apply in self.appliers:
            apply(config)
        self._has_models = bool(config.models)
        log.info("The config is reloaded")
        changed = _changed_settings(self._running, config)
        if names := [name for name in changed if name.partition(".")[0] in self._used]:
            log.warning("These changed settings need a restart: %s", ", ".join(names))


def _changed_settings(old: Struct, new: Struct, table: str = "") -> Iterator[str]:
    """Yield the dotted name of each setting that differs and that a reload cannot apply."""
    for field in old.__struct_fields__:
        name, before, after = table + field, getattr(old, field), getattr(new, field)
        if isinstance(before, Struct):
            yield from _changed_settings(before, after, f"{name}.")
        elif before != after and name not in _RELOADABLE:
            yield name
