"""`stoker serve`: a supervised worker, and with --http its gateway."""

import signal
import sys
import threading
from contextlib import ExitStack
from functools import partial

import msgspec
import zmq

from stoker import places
from stoker.cli import options
from stoker.config import Config
from stoker.core.connection import Connection
from stoker.gateway.port import open_port
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.errors import AbortedError, ConfigError, WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.settings import CANNOT_START, Address, WorkerSettings

_say = partial(print, file=sys.stderr, flush=True)


def serve(
    models: options.Models = None,
    bind: options.Bind = None,
    http: options.Http = None,
    config: options.ConfigFile = None,
    key: options.WorkerKey = None,
    allow: options.Allow = None,
    api_key: options.ApiKeyText = None,
    allow_host: options.AllowHost = None,
    cors_origin: options.CorsOrigin = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    insecure: options.Insecure = False,
    offline: options.Offline = False,
    log_level: options.Level = None,
    plugin: options.Plugins = None,
) -> None:
    """Run a worker that is restarted when it dies. With --http, serve OpenAI's API too."""
    chosen, endpoint = options.worker_config(
        config, models, bind, key, allow, log_level, plugin, insecure=insecure, offline=offline
    )
    if endpoint.startswith("tcp://") and endpoint.endswith((":*", ":0")):
        raise ConfigError(f"Cannot serve at {endpoint}: each new worker must have the same port")
    options.apply_http(chosen, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
    options.start_logging(chosen.log_level)
    settings = chosen.for_worker(endpoint, places.find_home(), supervised=True)
    if failure := (_with_gateway if chosen.http.address else _alone)(chosen, settings):
        # The worker's log, which is on the screen already, has the rest.
        if failure.details["exit_code"] != CANNOT_START:
            _say(f"error: {failure.message.splitlines()[0]}")
        sys.exit(1)


def _alone(config: Config, settings: WorkerSettings) -> WorkerUnavailableError | None:
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    supervisor = Supervisor(settings, config.supervisor, _say, lambda _: stopping.set())
    while not supervisor.ready.is_set() and not stopping.wait(0.05):
        pass
    if not stopping.is_set():
        _say(f"Serving {settings.endpoint}")
    while not stopping.wait(1):
        pass
    supervisor.stop()
    return supervisor.failure


def _with_gateway(config: Config, settings: WorkerSettings) -> WorkerUnavailableError | None:
    port = open_port(config)
    address = Address(options.dialled(settings.endpoint))
    if settings.secret_key:  # The gateway is a client like any other, and needs a key too.
        public, secret = (key.decode() for key in zmq.curve_keypair())
        server_key = zmq.curve_public(settings.secret_key.encode()).decode()
        address = Address(address.endpoint, server_key, secret)
        allowed = [*settings.allowed_clients, public]
        settings = msgspec.structs.replace(settings, allowed_clients=allowed)
    connection = Connection(address, config.http.worker_timeout_seconds)

    with ExitStack() as stack:
        supervisor = Supervisor(settings, config.supervisor, _say, connection.shut)
        stack.callback(supervisor.stop)
        stack.callback(connection.shut, AbortedError("The gateway has stopped"))
        from stoker.gateway.server import Gateway  # This is slow, so the worker starts meanwhile.

        names = [entry.model_id for entry in config.models]
        Gateway(
            port, config, connection, [CatalogueEntry(name, name) for name in names]
        ).serve_all()
    return supervisor.failure
