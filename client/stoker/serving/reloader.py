"""What SIGHUP does."""

import signal
from collections.abc import Callable

from stoker.config import Config
from stoker.logs import log
from stoker_protocol.errors import StokerError


class Reloader:
    """Reads the config again after SIGHUP. One that is at fault changes nothing."""

    def __init__(self, read: Callable[[], Config], *appliers: Callable[[Config], None]) -> None:
        self._read, self._asked = read, False
        self.appliers = [*appliers]
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_asked", True))

    def tick(self) -> None:
        if self._asked:
            self._asked = False
            try:
                config = self._read()
                for apply in self.appliers:
                    apply(config)
                log.info("The config is reloaded")
            except StokerError as error:
                log.error("The config is not reloaded: %s", error)
