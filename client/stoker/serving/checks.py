"""What can be seen to be wrong with a service's config, without binding or loading anything."""

import subprocess

import msgspec

from stoker import places
from stoker.config import Config
from stoker.gateway.port import check_port
from stoker.supervision.process import worker_command
from stoker_protocol.endpoints import check_endpoint
from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import WorkerSettings


def checked_settings(config: Config) -> WorkerSettings:
    settings = config.for_worker(config.endpoint, places.find_home(), supervised=True)
    check_endpoint(settings)
    if config.endpoint.startswith("tcp://") and config.endpoint.endswith((":*", ":0")):
        raise ConfigError(f"Cannot serve at {config.endpoint}: each new worker needs the same port")
    if config.http.address:
        check_port(config)
    return settings


def check_fully(config: Config) -> None:
    """Only a worker can judge models and plugins, so one is started to do that alone."""
    settings = msgspec.structs.replace(checked_settings(config), check_only=True)
    arguments, environment = worker_command(settings)
    done = subprocess.run(arguments, env=environment, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").splitlines()
        raise ConfigError(said[-1] if said else f"The check ended with code {done.returncode}")
