"""`stoker serve`: a supervised worker, and with --http its gateway."""

import sys
from typing import Annotated

from typer import Option

from stoker.cli import options, terminal
from stoker.config.file import Config
from stoker.serving.service import Service, check_config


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
