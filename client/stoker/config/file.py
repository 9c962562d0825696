"""Reads and validates the config file, and derives the worker's settings from it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from stoker.config import keys, normalize
from stoker.config.chat_template import read_chat_templates
from stoker.config.normalize import (
    canonical_host,
    canonical_origin,
    normalize_choices,
    suggest_config_key,
)
from stoker.config.paths import (
    StrPath,
    absolute,
    default_endpoint,
    find_home,
    locate_endpoint,
    locate_model,
    locate_plugin,
)
from stoker_protocol.codec import validate
from stoker_protocol.errors import ConfigError, InvalidRequestError
from stoker_protocol.options import (
    AppConfig,
    CatalogueEntry,
    ChatOptions,
    LogLevel,
    Name,
    Priority,
    with_defaults,
)
from stoker_protocol.service import LogFormat
from stoker_protocol.settings import (
    CacheSettings,
    JournalSettings,
    Limits,
    PoolSettings,
    Seconds,
    WorkerSettings,
)

FORMAT_VERSION = 1


class SupervisorConfig(Struct, forbid_unknown_fields=True):
    """The `[supervisor]` table: when a worker is restarted."""

    immediate_restarts: Annotated[int, Meta(ge=0)] = 5
    """The restarts in a minute that have no delay. Each further one doubles the delay."""
    max_backoff_seconds: Seconds = 10.0
    hang_seconds: Annotated[float, Meta(ge=1, le=86_400)] = 10.0
    standby: bool | None = None
    """Whether a second process is kept ready to take over. Only `stoker serve` defaults to one."""
    standby_loads_all: bool = False
    """Whether the standby also loads the models of which it needs a copy, on a GPU or in RAM."""


class ApiKey(Struct, forbid_unknown_fields=True):
    """An entry of `http.keys`: a bearer token, with its client's name and priority."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    key: Name
    priority: Priority | None = None

    def __post_init__(self) -> None:
        self.key = self.key.strip()  # HTTP strips the spaces around a header's value.
        if not self.key:
            raise ValueError("The API key is empty")


class HttpConfig(Struct, forbid_unknown_fields=True):
    """The `[http]` table: the gateway's address, access rules and timeouts."""

    address: str | None = None
    keys: list[ApiKey] = []
    allowed_hosts: list[str] = []
    cors_origins: list[str] = []
    tls_cert: str | None = None
    tls_key: str | None = None
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 30.0
    worker_timeout_seconds: Seconds = 30.0
    read_timeout_seconds: Seconds = 20.0
    allow_downloads: bool = False
    """Whether callers may download models from Hugging Face, and use those in the store."""

    def __post_init__(self) -> None:
        self.allowed_hosts = [*map(canonical_host, self.allowed_hosts)]
        self.cors_origins = [*map(canonical_origin, self.cors_origins)]
        for attribute in ("name", "key"):
            if len({getattr(each, attribute) for each in self.keys}) < len(self.keys):
                raise ValueError(f"Two API keys have the same `{attribute}`")


class Config(Struct, forbid_unknown_fields=True):
    """The whole config file, which docs/serving.md describes."""

    version: int = FORMAT_VERSION
    bind: str | None = None
    key: str | None = None
    allow: list[str] = []
    operators: list[str] = []
    insecure: bool = False
    offline: bool = False
    log_level: LogLevel = "WARN"
    log_format: LogFormat = "text"
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 10.0
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    speculation: bool = True
    models: list[CatalogueEntry] = []
    limits: Limits = field(default_factory=Limits)
    plugins: list[Name] = []
    pool: PoolSettings = field(default_factory=PoolSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)
    journal: JournalSettings = field(default_factory=JournalSettings)
    supervisor: SupervisorConfig = field(default_factory=SupervisorConfig)
    http: HttpConfig = field(default_factory=HttpConfig)

    def __post_init__(self) -> None:
        AppConfig(self.models)  # Constructing it validates the catalogue.

    @property
    def endpoint(self) -> str:
        return self.bind or default_endpoint(find_home())

    def add_models(self, names: Sequence[str], chat_template: str | None = None) -> None:
        """Add the models named on the command line, and give each of them `chat_template`."""
        for name in names:
            if all(entry.model_id != name for entry in self.models):
                fields = {"model_id": name, "model": locate_model(name)}
                self.models.append(validate(fields, CatalogueEntry))
        if chat_template is None:
            return
        if not names:
            raise ConfigError("--chat-template applies to the MODEL arguments, and there are none")
        read_chat_templates([options := validate({"chat_template": chat_template}, ChatOptions)])
        for entry in self.models:
            if entry.model_id in names:
                entry.overrides = with_defaults(options, entry.overrides)

    def for_own_worker(
        self, endpoint: str, home: Path, cache_in: Path | None = None
    ) -> WorkerSettings:
        """Return the settings for a private or shared worker, which ignores `key` and `allow`."""
        keyless = msgspec.structs.replace(self, key=None, allow=[], operators=[])
        return keyless.for_worker(endpoint, home, supervised=True, cache_in=cache_in)

    def client_keys(self, *, reloading: bool) -> tuple[list[str], list[str]]:
        """Return every allowed public key, and the operators'. A reload skips a deleted file."""

        def read(sources: list[str]) -> list[str]:
            if reloading:
                sources = [each for each in sources if keys.is_key(each) or absolute(each).exists()]
            return [key for source in sources for key in keys.read_allowed(source)]

        operators = read(self.operators)
        return read(self.allow) + operators, operators

    def for_worker(
        self,
        endpoint: str,
        home: Path,
        *,
        supervised: bool,
        cache_in: Path | None = None,
        reloading: bool = False,
    ) -> WorkerSettings:
        allowed, operators = self.client_keys(reloading=reloading)
        if not reloading:
            if self.key and not allowed:
                raise ConfigError(
                    "A worker with a key needs its clients' public keys: pass --allow"
                )
            if (self.allow or self.operators) and not self.key:
                raise ConfigError("An allow-list needs the worker's own key: pass --key")
        return WorkerSettings(
            endpoint=endpoint,
            home=str(home),
            offline=self.offline,
            models=self.models,
            limits=self.limits,
            cache=self.cache,
            journal=self.journal,
            pool=self.pool,
            plugins=[*map(locate_plugin, dict.fromkeys(self.plugins))],
            cache_folder=str((cache_in or home) / "cache"),
            speculation=self.speculation,
            log_level=self.log_level,
            log_format=self.log_format,
            drain_seconds=self.drain_seconds,
            threads=self.threads,
            secret_key=keys.read_secret(self.key) if self.key else None,
            allowed_clients=allowed,
            operators=operators,
            insecure=self.insecure,
            supervised=supervised,
            stall_seconds=self.supervisor.hang_seconds,
            keeps_standby=supervised and bool(self.supervisor.standby),
            standby_loads_all=self.supervisor.standby_loads_all,
        )


def read_config(source: StrPath | Mapping[str, Any] | None) -> Config:
    """Read a TOML file, or a mapping of the same shape. Paths are relative to the file."""
    if source is None or isinstance(source, Mapping):
        return _parse_config(dict(source or {}), "the config", Path())
    import tomllib

    path = absolute(source)
    return _parse_config(normalize.parse_file(path, "TOML", tomllib.loads), str(path), path.parent)


def _parse_config(values: dict[str, Any], origin: str, base: Path) -> Config:
    if isinstance(version := values.get("version"), int) and version > FORMAT_VERSION:
        raise ConfigError(f"{origin} has version {version}. This Stoker reads {FORMAT_VERSION}.")
    try:
        plain = msgspec.to_builtins(values, enc_hook=os.fspath)
        config = validate(normalize_choices(plain, Config), Config)
    except (InvalidRequestError, TypeError) as cause:
        raise ConfigError(f"In {origin}: {_explain_unknown_key(str(cause))}") from None

    def resolve(path: str) -> str:
        return path if keys.is_key(path) else str(absolute(path, base))

    AppConfig(config.models).rename_models(lambda name: locate_model(name, base))
    read_chat_templates((entry.overrides for entry in config.models), base)
    config.plugins = [resolve(each) if each.endswith(".py") else each for each in config.plugins]
    config.bind = config.bind and locate_endpoint(config.bind, base)
    config.key = config.key and resolve(config.key)
    config.allow = [resolve(each) for each in config.allow]
    config.operators = [resolve(each) for each in config.operators]
    http = config.http
    http.tls_cert, http.tls_key = (each and resolve(each) for each in (http.tls_cert, http.tls_key))
    return config


def _explain_unknown_key(problem: str) -> str:
    """Reword an unknown-field error for a config file, and suggest the intended setting."""
    pattern = r"Stoker does not support the field `([^`]*)`(?: - at `\$\.([^`]*)`)?"
    if (unknown := re.match(pattern, problem)) is None:
        return problem
    advice = suggest_config_key(unknown[1], re.sub(r"\[\d+\]", "", unknown[2] or ""), Config)
    problem = unknown[0].replace("Stoker does not support the field", "there is no setting")
    return f"{problem}. {advice}" if advice else problem
