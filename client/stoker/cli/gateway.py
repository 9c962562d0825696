"""`stoker gateway`: the HTTP gateway alone."""

import os
from typing import Annotated

from typer import Option

from stoker.api.launch import find_addresses
from stoker.cli import options
from stoker.config.file import Config, read_config
from stoker.config.paths import dialled
from stoker.core.connection import Connection
from stoker.core.logs import start_logging
from stoker.gateway.listener import open_listener
from stoker.serving.reloader import ConfigReloader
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
    from stoker.gateway.server import GatewayServer
    from stoker.gateway.upstream import WorkerUpstream

    def read() -> Config:
        chosen = read_config(config)
        chosen.insecure |= insecure
        chosen.http.address = chosen.http.address or "127.0.0.1:8080"
        chosen.add_models(models or [])
        options.apply_http(chosen, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
        options.apply_logging(chosen, log_level, log_format)
        return chosen

    def on_tick() -> None:
        reloader.reload_if_requested()
        notifier.ready()
        notifier.healthy()

    chosen, notifier = read(), Notifier()
    reloader = ConfigReloader(read, chosen, _SETTINGS_USED)
    say = start_logging(chosen.log_level, chosen.log_format)
    given = os.environ.get("STOKER_ENDPOINT")
    addresses = find_addresses(
        connect or given or (chosen.bind and dialled(chosen.bind)), key, server_key
    )
    listener = open_listener(chosen)
    connection = Connection(addresses, chosen.http.worker_timeout_seconds)
    try:
        upstream = WorkerUpstream(connection, chosen.models)
        server = GatewayServer(listener, chosen, upstream, notifier, on_tick)
        reloader.subscribers += [server.reload_keys, lambda new: upstream.reload_models(new.models)]
        server.serve_until_stopped(say)
    finally:
        connection.shut(AbortedError("The gateway has stopped"))
