"""A worker's settings, its endpoint rules, and its status lines and exit codes."""

import ipaddress
import zlib
from collections.abc import Iterator, MutableMapping
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field, json, structs

from stoker_protocol.errors import ConfigError
from stoker_protocol.options import CatalogueEntry, LogLevel, Positive
from stoker_protocol.service import LogFormat

Seconds = Annotated[float, Meta(gt=0, le=86_400)]

ADDRESS_SCHEME = "file://"
"""The prefix of an endpoint that names an `Address` file, used where ipc is unavailable."""

SETTINGS_VARIABLE = "STOKER_WORKER_SETTINGS"
"""Holds `WorkerSettings` as JSON. They include a key, so they stay off the command line."""
# Chat templates make the settings longer than one variable may be: 32,767 characters on Windows,
# and 128 KiB on Linux. The rest goes into further variables, which are numbered from 1.
_VARIABLE_LENGTH = 16_000

# The lines that a supervised worker writes to its standard output.
ALIVE = b"alive\n"
BUSY = b"busy\n"
"""A heartbeat like `ALIVE`, from a worker that has had work since its last one."""
READY = b"ready\n"
MODELS = b"models "
"""Answers new settings. This prefix is followed by the catalogue that now applies, as JSON."""
MIRROR = b"mirror "
"""This prefix is followed by the models for a standby to load. The supervisor forwards the line."""
STANDING_BY = b"standing by\n"
"""A standby's answer to `MIRROR`."""

# The lines that a worker reads. Any other line holds new settings, and an empty one means stop.
TAKE_OVER = b"take over\n"
HAND_OVER = b"hand over\n"
"""Tells the active worker to exit, as soon as that fails no request."""
STANDBY_PID = b"standby "
"""This prefix is followed by the process id of the standby that is ready, or by 0."""

CANNOT_START = 78
"""The exit code for a bad endpoint or model, which a restart would not fix."""
IDLE = 75
"""The exit code of a worker that has had no client for `idle_seconds`."""
SUSPENDED = 76
"""The exit code of a worker that has ended to free its device. The next must start at once."""

NO_MODEL_LEFT = (
    "The config names no model, so it may be empty or half written. To drop every model, restart."
)
_CONFIG_NAMES = {"endpoint": "bind", "stall_seconds": "supervisor.hang_seconds"}


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """The worker's limits on requests, queues and clients."""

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
    """The settings of the prefix cache, in memory and on disk."""

    shared: bool = True
    """Whether a client's prompt can reuse a prefix that another client cached."""
    disk: bool = True
    max_disk_bytes: Annotated[int, Meta(ge=0)] = 4 * 2**30


class JournalSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The limits of the journal of durable answers."""

    max_bytes: Annotated[int, Meta(ge=2**16)] = 2**30
    ttl_seconds: Annotated[float, Meta(gt=0, le=2**32)] = 7 * 86_400.0
    """How long an answer is kept after its last chunk."""


class PoolSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The limits on how many models stay loaded, and for how long."""

    max_bytes: Annotated[int, Meta(ge=1)] | None = None
    max_models: Positive | None = None
    ttl_seconds: Annotated[float, Meta(ge=0)] = 1800.0


class PluginSpec(Struct, frozen=True):
    """A plugin module for the worker to import."""

    module: str
    folder: str | None = None
    """The folder that holds the module, if it is not on the worker's import path."""


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """Everything that a worker process is started with."""

    endpoint: str
    home: str
    offline: bool = False
    models: list[CatalogueEntry] = []
    limits: Limits = field(default_factory=Limits)
    cache: CacheSettings = field(default_factory=CacheSettings)
    cache_folder: str
    journal: JournalSettings = field(default_factory=JournalSettings)
    pool: PoolSettings = field(default_factory=PoolSettings)
    plugins: list[PluginSpec] = []
    speculation: bool = True
    log_level: LogLevel = "WARN"
    threads: Positive | None = None
    secret_key: str | None = None
    allowed_clients: list[str] = []
    """The clients' public CURVE keys. Like `secret_key`, they are in Z85."""
    operators: list[str] = []
    """Those of `allowed_clients` that may send admin requests."""
    insecure: bool = False
    supervised: bool = False
    check_only: bool = False
    standby: bool = False
    """Whether this worker binds the endpoint only once it is told to take over."""
    keeps_standby: bool = False
    """Whether the supervisor keeps a standby beside the active worker."""
    standby_loads_all: bool = False
    listener_store: tuple[int, int] | None = None
    """The descriptors of a socket pair in which each worker leaves its listening socket."""
    stall_seconds: Seconds = 10.0
    """How long a computation may make no progress before the worker counts as hung."""
    drain_seconds: float = 0.0
    idle_seconds: float | None = None
    log_format: LogFormat = "text"
    address_host: str = "127.0.0.1"
    """The host to bind when the endpoint is an address file."""
    print_settings: list[str] = []
    """A command that rereads the config file and prints the new settings, for a live reload."""

    @property
    def exit_log(self) -> Path:
        """The file that tells the next worker at this endpoint how the last one ended."""
        scheme, _, location = self.endpoint.partition("://")
        if scheme == "tcp":
            return Path(self.home, "run", f"tcp-{zlib.crc32(location.encode()):08x}.exits")
        return Path(f"{location}.exits")

    @property
    def suspension_file(self) -> Path:
        """The file that exists while the workers at this endpoint are suspended."""
        return self.exit_log.with_suffix(".suspended")

    def to_variables(self) -> dict[str, str]:
        """Return the environment variables that pass these settings to a worker process."""
        text = json.encode(self).decode()
        parts = (text[at : at + _VARIABLE_LENGTH] for at in range(0, len(text), _VARIABLE_LENGTH))
        return dict(zip(_variable_names(), parts, strict=False))

    @classmethod
    def pop_from(cls, environment: MutableMapping[str, str]) -> "WorkerSettings":
        """Read the settings, and remove their variables so that no child process inherits them."""
        names = takewhile(environment.__contains__, _variable_names())
        return json.decode("".join(map(environment.pop, names)), type=cls)

    def reloaded(self, new: "WorkerSettings") -> "WorkerSettings":
        """Return these settings, updated with those in `new` that can change without a restart."""
        if new.secret_key != self.secret_key:
            raise ConfigError("The worker's own key changes only with a restart")
        if self.models and not new.models:
            raise ConfigError(NO_MODEL_LEFT)
        return structs.replace(self.with_keys_of(new), models=new.models)

    def with_keys_of(self, new: "WorkerSettings") -> "WorkerSettings":
        return structs.replace(self, allowed_clients=new.allowed_clients, operators=new.operators)

    def needing_restart(self, new: "WorkerSettings") -> list[str]:
        """Return the config keys of the settings that differ in `new`."""
        changed = changed_settings(self, structs.replace(new, print_settings=self.print_settings))
        return [_CONFIG_NAMES.get(name, name) for name in changed]


def _variable_names() -> Iterator[str]:
    return (f"{SETTINGS_VARIABLE}{number or ''}" for number in count())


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
    """Reject a malformed or unprotected endpoint. Return whether other machines can reach it."""
    endpoint = settings.endpoint
    scheme, _, location = endpoint.partition("://")
    if location and (scheme == "ipc" or (scheme == "file" and not settings.secret_key)):
        return False
    if scheme != "tcp":
        raise ConfigError(f"Cannot bind {endpoint}: use ipc://PATH or tcp://HOST:PORT")
    host, _, port = location.rpartition(":")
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
