"""What a worker process is started with, and what it tells whoever started it.

Which endpoints a worker may bind.
"""

import ipaddress
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field, structs

from stoker_protocol.errors import ConfigError
from stoker_protocol.options import CatalogueEntry, LogLevel, Positive
from stoker_protocol.service import LogFormat

Seconds = Annotated[float, Meta(gt=0, le=86_400)]

ADDRESS_SCHEME = "file://"
"""An endpoint that names an `Address` file, for where an ipc socket cannot be used."""

SETTINGS_VARIABLE = "STOKER_WORKER_SETTINGS"
"""Holds `WorkerSettings` as JSON. Other users can read a command line, and these hold a key."""

# The lines that a supervised worker writes to its standard output.
ALIVE = b"alive\n"
READY = b"ready\n"
MODELS = b"models "
"""Then, as JSON, the new catalogue that it has loaded."""

CANNOT_START = 78
"""The exit code of a worker whose endpoint or models are at fault: trying again will not help."""
IDLE = 75
"""The exit code of a worker that has had no client for `idle_seconds`."""

NO_MODEL_LEFT = (
    "The config names no model, so it may be empty or half written. To drop every model, restart."
)
_CONFIG_NAMES = {"endpoint": "bind", "stall_seconds": "supervisor.hang_seconds"}


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    max_frame_bytes: Annotated[int, Meta(ge=1024, le=2**30)] = 16 * 2**20
    max_nesting: Annotated[int, Meta(ge=8, le=256)] = 64
    max_n: Positive = 128
    max_stop_strings: Positive = 64
    max_stop_length: Positive = 1024
    max_streams_per_client: Positive = 256
    max_queue: Positive = 2048
    max_queue_bytes: Annotated[int, Meta(ge=1024)] = 512 * 2**20
    max_clients: Positive = 10_000
    lease_seconds: Annotated[float, Meta(ge=1, le=86_400)] = 30.0


class CacheSettings(Struct, frozen=True, forbid_unknown_fields=True):
    shared: bool = True
    """Whether one client's prompt can use the prefix that another's left."""
    disk: bool = True
    max_disk_bytes: Annotated[int, Meta(ge=0)] = 4 * 2**30


class PoolSettings(Struct, frozen=True, forbid_unknown_fields=True):
    max_bytes: Annotated[int, Meta(ge=1)] | None = None
    max_models: Positive | None = None
    ttl_seconds: Annotated[float, Meta(ge=0)] = 1800.0


class PluginSpec(Struct, frozen=True):
    module: str
    folder: str | None = None
    """Where it is, if the worker would not find it."""


class WorkerSettings(Struct, frozen=True, kw_only=True):
    endpoint: str
    home: str
    offline: bool = False
    models: list[CatalogueEntry] = []
    limits: Limits = field(default_factory=Limits)
    cache: CacheSettings = field(default_factory=CacheSettings)
    cache_folder: str
    pool: PoolSettings = field(default_factory=PoolSettings)
    plugins: list[PluginSpec] = []
    speculation: bool = True
    log_level: LogLevel = "WARN"
    threads: Positive | None = None
    secret_key: str | None = None
    allowed_clients: list[str] = []
    """CURVE keys are in Z85."""
    insecure: bool = False
    supervised: bool = False
    check_only: bool = False
    stall_seconds: Seconds = 10.0
    """How long computing may make no progress before the worker counts as hung."""
    drain_seconds: float = 0.0
    idle_seconds: float | None = None
    log_format: LogFormat = "text"
    address_host: str = "127.0.0.1"
    """Where a worker listens whose endpoint is an address file."""
    print_settings: list[str] = []
    """The command that prints these again, from the config file as it is by then."""

    @property
    def exit_log(self) -> Path:
        """The file that tells the next worker at this endpoint how the last one ended."""
        scheme, _, place = self.endpoint.partition("://")
        if scheme == "tcp":
            return Path(self.home, "run", f"tcp-{zlib.crc32(place.encode()):08x}.exits")
        return Path(f"{place}.exits")

    def reloaded(self, new: "WorkerSettings") -> "WorkerSettings":
        """These, with what a running worker can take from the new ones."""
        if new.secret_key != self.secret_key:
            raise ConfigError("The worker's own key changes only with a restart")
        if self.models and not new.models:
            raise ConfigError(NO_MODEL_LEFT)
        return structs.replace(self, models=new.models, allowed_clients=new.allowed_clients)

    def needing_restart(self, new: "WorkerSettings") -> list[str]:
        """The config file's names of the settings that differ in `new`."""
        changed = changed_settings(self, structs.replace(new, print_settings=self.print_settings))
        return [_CONFIG_NAMES.get(name, name) for name in changed]


def changed_settings(old: Struct, new: Struct, table: str = "") -> Iterator[str]:
    """Yield the dotted name of each setting that differs."""
    for each in old.__struct_fields__:
        before, after = getattr(old, each), getattr(new, each)
        if isinstance(before, Struct):
            yield from changed_settings(before, after, f"{table}{each}.")
        elif before != after:
            yield table + each


class Address(Struct, frozen=True):
    """Where a worker listens, with the CURVE keys (in Z85) that a client needs there."""

    endpoint: str
    server_key: str | None = None
    secret_key: str | None = None
    version: int = 1


def check_endpoint(settings: WorkerSettings) -> bool:
    """Refuse one that is malformed or unprotected. Return whether other machines can reach it."""
    endpoint = settings.endpoint
    scheme, _, place = endpoint.partition("://")
    if place and (scheme == "ipc" or (scheme == "file" and not settings.secret_key)):
        return False
    if scheme != "tcp":
        raise ConfigError(f"Cannot bind {endpoint}: use ipc://PATH or tcp://HOST:PORT")
    host, _, port = place.rpartition(":")
    if not host or not (port == "*" or (port.isdecimal() and int(port) < 2**16)):
        raise ConfigError(f"Cannot bind {endpoint}: use tcp://HOST:PORT, with a port to 65535")
    try:
        exposed = not ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        exposed = host != "localhost"
    if exposed and not settings.secret_key and not settings.insecure:
        raise ConfigError(
            f"{endpoint} can be reached from other machines. Make keys with `stoker keygen`"
            " and pass --key and --allow, or pass --insecure."
        )
    return exposed
