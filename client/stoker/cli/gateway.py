"""`stoker gateway`: the HTTP gateway alone."""

from typing import Annotated

from typer import Option

from stoker.cli import options
from stoker.config import read_config
from stoker.core.connection import Connection
from stoker.gateway.port import open_port
from stoker.launch import find_address
from stoker_protocol.errors import AbortedError


def gateway(
    models: options.Models = None,
    connect: Annotated[
        str | None, Option(metavar="ENDPOINT", envvar="STOKER_ENDPOINT", help="The worker.")
    ] = None,
    http: options.Http = None,
    config: options.ConfigFile = None,
    key: Annotated[str | None, Option(metavar="FILE", help="The gateway's secret key.")] = None,
    server_key: Annotated[
        str | None, Option(metavar="FILE", help="The worker's public key.")
    ] = None,
    api_key: options.ApiKeyText = None,
    allow_host: options.AllowHost = None,
    cors_origin: options.CorsOrigin = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    insecure: options.Insecure = False,
    log_level: options.Level = None,
) -> None:
    """Serve OpenAI's API from a running worker: its operator's models, or those named here."""
    from stoker.gateway.server import Gateway

    chosen = read_config(config)
    chosen.insecure |= insecure
    chosen.http.address = chosen.http.address or "127.0.0.1:8080"
    options.add_models(chosen, models)
    options.apply_http(chosen, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
    options.apply_log_level(chosen, log_level)
    options.start_logging(chosen.log_level)
    address = find_address(
        connect or (chosen.bind and options.dialled(chosen.bind)), key, server_key
    )
    port = open_port(chosen)
    connection = Connection(address, chosen.http.worker_timeout_seconds)
    try:
        Gateway(port, chosen, connection, chosen.models).serve_all()
    finally:
        connection.shut(AbortedError("The gateway has stopped"))
