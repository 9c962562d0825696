"""The server commands: `stoker serve`, `worker`, `gateway` and `keygen`.

A flag overrides its environment variable, and both override the config file.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated, get_args

import msgspec
from typer import Argument, Option

from stoker.api.launch import find_addresses
from stoker.cli import terminal
from stoker.cli.options import Offline, TemplateOverride
from stoker.config import keys, paths
from stoker.config.file import ApiKey, Config, read_config
from stoker.config.normalize import canonical_host, canonical_origin, match_choice
from stoker.core.connection import Connection
from stoker.core.logs import start_logging
from stoker.gateway.listener import open_listener
from stoker.serving.reloader import ConfigReloader
from stoker.serving.service import Service, check_config
from stoker.supervision.process import module_command, worker_command
from stoker_protocol.errors import AbortedError, ConfigError
from stoker_protocol.options import LOG_LEVELS
from stoker_protocol.service import LogFormat, SystemdNotifier
from stoker_protocol.settings import SUSPENDED

_GATEWAY_SETTINGS = ("bind", "insecure", "log_level", "log_format", "limits", "http")

PinnedModels = Annotated[
    list[str] | None, Argument(metavar="[MODEL]...", help="Models to load and keep loaded.")
]
Bind = Annotated[
    str | None,
    Option(metavar="ENDPOINT", envvar="STOKER_ENDPOINT", help="ipc://PATH or tcp://HOST:PORT."),
]
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML config file.")]
WorkerKey = Annotated[
    str | None, Option(metavar="FILE", help="The worker's secret key, from `stoker keygen`.")
]
Allow = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="A client's public key, or a folder of them. Can be repeated."),
]
Operator = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Like --allow, for a client that may also suspend and cancel."),
]
Insecure = Annotated[
    bool, Option("--insecure", help="Accept other machines without a key or encryption.")
]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="MODULE", help="A module or .py file for the worker to load."),
]
Level = Annotated[
    str | None, Option(metavar="LEVEL", help="TRACE, DEBUG, INFO, WARN, ERROR or SILENT.")
]
Format = Annotated[str | None, Option(metavar="FORMAT", help="text, or json for JSON Lines.")]
Http = Annotated[str | None, Option(metavar="HOST:PORT", help="Where to serve the HTTP APIs.")]
ApiKeyText = Annotated[
    str | None,
    Option(metavar="KEY", envvar="STOKER_API_KEY", help="The API key that HTTP clients must send."),
]
AllowHost = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A host name that HTTP clients may use. Can be repeated."),
]
CorsOrigin = Annotated[
    list[str] | None,
    Option(metavar="URL", help="A web origin that may call the API. Can be repeated."),
]
TlsCert = Annotated[str | None, Option(metavar="FILE", help="A PEM certificate chain, for HTTPS.")]
TlsKey = Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")]


def serve(
    models: PinnedModels = None,
    bind: Bind = None,
    http: Http = None,
    config_file: ConfigFile = None,
    key: WorkerKey = None,
    allow: Allow = None,
    operator: Operator = None,
    api_key: ApiKeyText = None,
    allow_host: AllowHost = None,
    cors_origin: CorsOrigin = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    insecure: Insecure = False,
    offline: Offline = False,
    log_level: Level = None,
    log_format: Format = None,
    plugin: Plugins = None,
    chat_template: TemplateOverride = None,
    standby: Annotated[
        bool | None, Option(help="Keep a second worker ready to take over. It is on by default.")
    ] = None,
    check: Annotated[bool, Option("--check", help="Check the config and exit.")] = False,
) -> None:
    """Run a worker, and restart it if it dies. With --http, also serve the HTTP APIs."""

    def load_config() -> Config:
        config = read_config(config_file)
        config.add_models(models or [], chat_template)
        _apply_worker_flags(config, bind, key, allow, operator, plugin, insecure, offline)
        _apply_http_flags(config, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
        apply_logging_flags(config, log_level, log_format)
        chosen = config.supervisor.standby if standby is None else standby
        config.supervisor.standby = chosen is not False
        return config

    if check:
        check_config(load_config())
        return terminal.print_line("The config is valid.")
    sys.exit(Service(load_config).run())


def worker(
    models: PinnedModels = None,
    bind: Bind = None,
    config_file: ConfigFile = None,
    key: WorkerKey = None,
    allow: Allow = None,
    operator: Operator = None,
    insecure: Insecure = False,
    offline: Offline = False,
    log_level: Level = None,
    log_format: Format = None,
    plugin: Plugins = None,
    chat_template: TemplateOverride = None,
    print_settings: Annotated[bool, Option("--print-settings", hidden=True)] = False,
) -> None:
    """Run a worker without a supervisor, for systemd and the like."""
    config = read_config(config_file)
    config.add_models(models or [], chat_template)
    _apply_worker_flags(config, bind, key, allow, operator, plugin, insecure, offline)
    apply_logging_flags(config, log_level, log_format)
    settings = config.for_worker(
        config.endpoint, paths.find_home(), supervised=False, reloading=print_settings
    )
    if print_settings:
        sys.stdout.buffer.write(msgspec.json.encode(settings))
        return
    # The engine cannot read a config file, so on SIGHUP it runs this command for new settings.
    reload_command = [*module_command("stoker")[0], *sys.argv[1:], "--print-settings"]
    settings = msgspec.structs.replace(settings, print_settings=reload_command)
    arguments, environment = worker_command(settings)
    if sys.platform == "win32":  # Windows cannot replace a process with `exec`.
        while (code := subprocess.call(arguments, env=environment)) == SUSPENDED:
            pass
        sys.exit(code)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is ignored until the worker sets a handler.
    os.execve(arguments[0], arguments, environment)


def gateway(
    models: PinnedModels = None,
    connect: Annotated[
        list[str] | None,
        Option(metavar="ENDPOINT", help="The worker's endpoint. Repeat it for failover."),
    ] = None,
    http: Http = None,
    config_file: ConfigFile = None,
    key: Annotated[str | None, Option(metavar="FILE", help="The gateway's secret key.")] = None,
    server_key: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The workers' public key. Repeat it if each has its own."),
    ] = None,
    api_key: ApiKeyText = None,
    allow_host: AllowHost = None,
    cors_origin: CorsOrigin = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    insecure: Insecure = False,
    log_level: Level = None,
    log_format: Format = None,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs for a running worker.

    It offers the models named here, or else those that the worker was started with.
    """
    from stoker.gateway.server import GatewayServer
    from stoker.gateway.worker_upstream import WorkerUpstream

    def load_config() -> Config:
        config = read_config(config_file)
        config.insecure |= insecure
        config.http.address = config.http.address or "127.0.0.1:8080"
        config.add_models(models or [])
        _apply_http_flags(config, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
        apply_logging_flags(config, log_level, log_format)
        return config

    def on_tick() -> None:
        reloader.reload_if_requested()
        notifier.ready()
        notifier.healthy()

    config, notifier = load_config(), SystemdNotifier()
    reloader = ConfigReloader(load_config, config, _GATEWAY_SETTINGS)
    announce = start_logging(config.log_level, config.log_format)
    configured = config.bind and paths.connectable_endpoint(config.bind)
    endpoints = connect or os.environ.get("STOKER_ENDPOINT") or configured
    addresses = find_addresses(endpoints, key, server_key)
    listener = open_listener(config)
    connection = Connection(addresses, config.http.worker_timeout_seconds)
    try:
        upstream = WorkerUpstream(connection, config.models, config.http.allow_downloads)
        server = GatewayServer(listener, config, upstream, notifier, on_tick)
        reloader.subscribers += [server.reload_keys, lambda new: upstream.reload_models(new.models)]
        server.serve_until_stopped(announce)
    finally:
        connection.shut_down(AbortedError("The gateway has stopped"))


def keygen(
    name: Annotated[
        str, Argument(help="Write the public key to NAME.key, and the secret to NAME.key_secret.")
    ] = "stoker",
) -> None:
    """Generate a key pair for a worker or a remote client."""
    public, secret = keys.generate(paths.absolute(name))
    terminal.print_line(f"Public key: {public}\nSecret key: {secret}")


def _apply_worker_flags(
    config: Config,
    bind: str | None,
    key: str | None,
    allow: list[str] | None,
    operators: list[str] | None,
    plugins: list[str] | None,
    insecure: bool,
    offline: bool,
) -> None:
    config.plugins += plugins or []
    config.key = key or config.key
    config.allow = allow or config.allow
    config.operators = operators or config.operators
    config.insecure |= insecure
    config.offline |= offline
    config.bind = paths.locate_endpoint(bind) if bind else config.bind


def _apply_http_flags(
    config: Config,
    address: str | None,
    api_key: str | None,
    hosts: list[str] | None,
    origins: list[str] | None,
    tls_cert: str | None,
    tls_key: str | None,
) -> None:
    http = config.http
    http.address = address or http.address
    try:
        http.keys = http.keys if api_key is None else [ApiKey("default", api_key)]
        http.allowed_hosts = [*map(canonical_host, hosts or http.allowed_hosts)]
        http.cors_origins = [*map(canonical_origin, origins or http.cors_origins)]
    except ValueError as cause:
        raise ConfigError(str(cause)) from None
    http.tls_cert, http.tls_key = tls_cert or http.tls_cert, tls_key or http.tls_key


def apply_logging_flags(config: Config, level: str | None, log_format: str | None) -> None:
    if log_format is not None:
        if (known_format := match_choice(log_format, get_args(LogFormat))) is None:
            raise ConfigError(f"--log-format cannot be {log_format}. Choose text or json.")
        config.log_format = known_format
    if level:
        if (known_level := match_choice(level, LOG_LEVELS)) is None:
            choices = ", ".join(LOG_LEVELS)
            raise ConfigError(f"--log-level cannot be {level}. Choose from {choices}.")
        config.log_level = known_level
