"""The flags that several commands share, and how they win over the environment and the config."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stoker import places
from stoker.config import Config, read_config
from stoker_protocol.codec import validate
from stoker_protocol.options import CatalogueEntry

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
Offline = Annotated[bool, Option("--offline", help="Use stored models only.")]
Level = Annotated[
    str | None, Option(metavar="LEVEL", help="TRACE, DEBUG, INFO, WARN, ERROR or SILENT.")
]


def worker_config(
    file: Path | None,
    models: list[str] | None,
    bind: str | None,
    key: str | None,
    allow: list[str] | None,
    log_level: str | None,
    *,
    insecure: bool,
    offline: bool,
) -> tuple[Config, str]:
    """The config with the flags applied, and the endpoint to bind."""
    config = read_config(file)
    for name in models or []:
        if all(entry.model_id != name for entry in config.models):
            named = {"model_id": name, "model": places.locate_model(name)}
            config.models.append(validate(named, CatalogueEntry))
    config.key = key or config.key
    config.allow = allow or config.allow
    config.insecure |= insecure
    config.offline |= offline
    apply_log_level(config, log_level)
    endpoint = bind or config.bind or places.default_endpoint(places.find_home())
    return config, endpoint


def apply_log_level(config: Config, level: str | None) -> None:
    if level:
        config.log_level = validate({"log_level": level.upper()}, Config).log_level
