"""`stoker gateway`: the HTTP gateway alone."""

import os
from typing import Annotated

from typer import Option

from stoker.cli import options
from stoker.config import Config, read_config
from stoker.core.connection import Connection
from stoker.gateway.port import open_port
from stoker.launch import find_addresses
from stoker.logs import start_logging
from stoker.places import dialled
from stoker.serving.reloader import Reloader
from stoker_protocol.errors import AbortedError
from stoker_protocol.service import Notifier

_SETTINGS_USED = ("bind", "insecure", "log_level", "log_format", "limits", "http")


def gateway(
    models: options.Models = None,
    connect: Annotated[
        list[str] | None,
        Option(metavar="ENDPOINT", help="The worker. Further ones are to fail over to."),
    ] = None,
    http: options.Http = None,
    config: options.ConfigFile = None,
    key: Annotated[str | None, Option(metavar="FILE", help="The gateway's secret key.")] = None,
    server_key: Annotated[
        list[str] | None, Option(metavar="FILE", help="The workers' public key, or each one's.")
    ] = None,
    api_key: options.ApiKeyText = None,
    allow_host: options.AllowHost = None,
    cors_origin: options.CorsOrigin = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    insecure: options.Insecure = False,
    log_level: options.Level = None,
    log_format: options.Format = None,
) -> None:
    """Serve OpenAI's API from a running worker: its operator's models, or those named here."""
    from stoker.gateway.one_worker import OneWorker
    from stoker.gateway.server import Gateway

    def read() -> Config:
        chosen = read_config(config)
        chosen.insecure |= insecure
        chosen.http.address = chosen.http.address or "127.0.0.1:8080"
        chosen.add_models(models or [])
        options.apply_http(chosen, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
        options.apply_logging(chosen, log_level, log_format)
        return chosen

    def tick() -> None:
        reloader.tick()
        notifier.ready()
        notifier.healthy()

    chosen, notifier = read(), Notifier()
    reloader = Reloader(read, chosen, _SETTINGS_USED)
    say = start_logging(chosen.log_level, chosen.log_format)
    given = os.environ.get("STOKER_ENDPOINT")
    addresses = find_addresses(
        connect or given or (chosen.bind and dialled(chosen.bind)), key, server_key
    )
    port = open_port(chosen)
    connection = Connection(addresses, chosen.http.worker_timeout_seconds)
    try:
        upstream = OneWorker(connection, chosen.models)
        server = Gateway(port, chosen, upstream, notifier, tick)
        reloader.appliers += [server.adopt_keys, lambda new: upstream.propose(new.models)]
        server.serve_all(say)
    finally:
        connection.shut(AbortedError("The gateway has stopped"))
