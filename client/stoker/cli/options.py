"""The flags that several commands share, and how they win over the environment and the config."""

from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option

from stoker.config import paths
from stoker.config.file import ApiKey, Config, read_config
from stoker.config.normalize import canonical_host, canonical_origin, choice_for
from stoker_protocol.errors import ConfigError
from stoker_protocol.options import LOG_LEVELS
from stoker_protocol.service import LogFormat

Models = Annotated[
    list[str] | None, Argument(metavar="[MODEL]...", help="Models to load, and to keep loaded.")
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
Insecure = Annotated[
    bool, Option("--insecure", help="Let other machines in without a key or encryption.")
]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="MODULE", help="A module or .py file for the worker to load."),
]
Offline = Annotated[bool, Option("--offline", help="Use stored models only.")]
Level = Annotated[
    str | None, Option(metavar="LEVEL", help="TRACE, DEBUG, INFO, WARN, ERROR or SILENT.")
]
Format = Annotated[str | None, Option(metavar="FORMAT", help="text, or json lines.")]
Http = Annotated[str | None, Option(metavar="HOST:PORT", help="Where to serve OpenAI's API.")]
ApiKeyText = Annotated[
    str | None, Option(metavar="KEY", envvar="STOKER_API_KEY", help="What HTTP callers must send.")
]
AllowHost = Annotated[
    list[str] | None, Option(metavar="NAME", help="A name that HTTP callers reach this machine by.")
]
CorsOrigin = Annotated[
    list[str] | None, Option(metavar="URL", help="A web origin that may call the API.")
]
TlsCert = Annotated[str | None, Option(metavar="FILE", help="A PEM certificate chain, for HTTPS.")]
TlsKey = Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")]


def worker_config(
    file: Path | None,
    models: list[str] | None,
    bind: str | None,
    key: str | None,
    allow: list[str] | None,
    plugins: list[str] | None,
    *,
    insecure: bool,
    offline: bool,
) -> Config:
    """The config, with the flags applied."""
    config = read_config(file)
    config.add_models(models or [])
    config.plugins += plugins or []
    config.key = key or config.key
    config.allow = allow or config.allow
    config.insecure |= insecure
    config.offline |= offline
    config.bind = paths.locate_endpoint(bind) if bind else config.bind
    return config


def apply_logging(config: Config, level: str | None, kind: str | None) -> None:
    if kind is not None:
        if (known_kind := choice_for(kind, get_args(LogFormat))) is None:
            raise ConfigError(f"--log-format cannot be {kind}. Choose text or json.")
        config.log_format = known_kind
    if level:
        if (known := choice_for(level, LOG_LEVELS)) is None:
            raise ConfigError(
                f"--log-level cannot be {level}. Choose from {', '.join(LOG_LEVELS)}."
            )
        config.log_level = known


def apply_http(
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
