"""`stoker serve`: a supervised worker, and with --http its gateway.

`stoker worker`: the bare worker.

`stoker gateway`: the HTTP gateway alone.

`stoker keygen`.
"""

import os
import signal
import subprocess
import sys
from typing import Annotated

import msgspec
from typer import Argument, Option

from stoker.api.launch import find_addresses
from stoker.cli import options, terminal
from stoker.config import keys, paths
from stoker.config.file import Config, read_config
from stoker.config.paths import connectable_endpoint
from stoker.core.connection import Connection
from stoker.core.logs import start_logging
from stoker.gateway.listener import open_listener
from stoker.serving.reloader import ConfigReloader
from stoker.serving.service import Service, check_config
from stoker.supervision.process import module_command, worker_command
from stoker_protocol.errors import AbortedError
from stoker_protocol.service import Notifier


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
    log_format: options.Format = None,
    plugin: options.Plugins = None,
    check: Annotated[bool, Option("--check", help="Check the config, and start nothing.")] = False,
) -> None:
    """Run a worker that is restarted when it dies. With --http, serve OpenAI's API too."""

    def read() -> Config:
        chosen = options.worker_config(
            config, models, bind, key, allow, plugin, insecure=insecure, offline=offline
        )
        options.apply_http(chosen, http, api_key, allow_host, cors_origin, tls_cert, tls_key)
        options.apply_logging(chosen, log_level, log_format)
        return chosen

    if check:
        check_config(read())
        return terminal.say("The config is valid.")
    sys.exit(Service(read).run())


def worker(
    models: options.Models = None,
    bind: options.Bind = None,
    config: options.ConfigFile = None,
    key: options.WorkerKey = None,
    allow: options.Allow = None,
    insecure: options.Insecure = False,
    offline: options.Offline = False,
    log_level: options.Level = None,
    log_format: options.Format = None,
    plugin: options.Plugins = None,
    print_settings: Annotated[bool, Option("--print-settings", hidden=True)] = False,
) -> None:
    """Run one worker and no supervisor, for systemd and the like."""
    chosen = options.worker_config(
        config, models, bind, key, allow, plugin, insecure=insecure, offline=offline
    )
    options.apply_logging(chosen, log_level, log_format)
    settings = chosen.for_worker(
        chosen.endpoint, paths.find_home(), supervised=False, reloading=print_settings
    )
    if print_settings:
        sys.stdout.buffer.write(msgspec.json.encode(settings))
        return
    again = [*module_command("stoker")[0], *sys.argv[1:], "--print-settings"]
    settings = msgspec.structs.replace(settings, print_settings=again)
    arguments, environment = worker_command(settings)
    if sys.platform == "win32":  # Windows cannot replace a process.
        sys.exit(subprocess.call(arguments, env=environment))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the worker has its own handler.
    os.execve(arguments[0], arguments, environment)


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
        connect or given or (chosen.bind and connectable_endpoint(chosen.bind)), key, server_key
    )
    listener = open_listener(chosen)
    connection = Connection(addresses, chosen.http.worker_timeout_seconds)
    try:
        upstream = WorkerUpstream(connection, chosen.models)
        server = GatewayServer(listener, chosen, upstream, notifier, on_tick)
        reloader.subscribers += [server.reload_keys, lambda new: upstream.reload_models(new.models)]
        server.serve_until_stopped(say)
    finally:
        connection.shut_down(AbortedError("The gateway has stopped"))


def keygen(
    name: Annotated[
        str, Argument(help="Writes NAME.key, to share, and NAME.key_secret.")
    ] = "stoker",
) -> None:
    """Make a key pair for a worker or a client on another machine."""
    public, secret = keys.generate(paths.absolute(name))
    terminal.say(f"Public key: {public}\nSecret key: {secret}")
