"""`stoker serve --check`, which a start and a reload also go through."""

import os

from stoker import places
from stoker.config import Config
from stoker.gateway.port import check_port
from stoker_protocol.endpoints import check_endpoint
from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import WorkerSettings


def check_service(config: Config) -> WorkerSettings:
    """Refuse what can be seen to be wrong without binding or loading anything."""
    settings = config.for_worker(config.endpoint, places.find_home(), supervised=True)
    check_endpoint(settings)
    if config.endpoint.startswith("tcp://") and config.endpoint.endswith((":*", ":0")):
        raise ConfigError(f"Cannot serve at {config.endpoint}: each new worker needs the same port")
    if config.http.address:
        check_port(config)
    for plugin in settings.plugins:
        if plugin.folder is None:
            raise ConfigError(f"There is no plugin module {plugin.module}")
    for entry in config.models:
        if entry.source.lower().endswith(".gguf") and not os.path.exists(entry.source):
            raise ConfigError(f"The model file does not exist: {entry.source}")
    return settings
