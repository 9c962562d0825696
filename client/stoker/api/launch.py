"""`spawn`, `shared` and `connect`: the three ways to get a client."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import msgspec

from stoker.api.client import Client
from stoker.config import keys, paths
from stoker.config.file import read_config
from stoker.config.paths import StrPath
from stoker.core.arguments import check_seconds
from stoker.core.connection import Connection
from stoker.supervision.daemon import DaemonLauncher
from stoker.supervision.process import check_can_spawn
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import Address

DEFAULT_TIMEOUT = 30.0


def spawn(
    *,
    home: StrPath | None = None,
    offline: bool = False,
    log_file: StrPath | None = None,
    plugins: Iterable[StrPath] = (),
    timeout: float = DEFAULT_TIMEOUT,
    config: StrPath | Mapping[str, Any] | None = None,
    standby: bool = False,
) -> Client:
    """Start a private, supervised worker. This returns at once, and calls wait for the worker.

    The worker's log goes to `log_file`, or else to standard error. `timeout` is how long a call
    waits while there is no worker. `config` is a config file, or a mapping of the same shape.
    `plugins` are modules, or .py files, for the worker to load. `standby` keeps a second process
    ready, which takes over at once if the worker dies.
    """
    check_can_spawn()
    options = read_config(config)
    options.supervisor.standby = _check_flag("standby", standby) or options.supervisor.standby
    options.offline |= offline
    options.plugins += [plugins] if isinstance(plugins, str) else [os.fspath(p) for p in plugins]
    root = paths.find_home(home)
    folder = paths.private_folder(root)
    endpoint = paths.endpoint_in(folder)
    settings = options.for_own_worker(endpoint, root, cache_in=folder)
    paths.sweep_private_folders(root)
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            log = log_file and open(paths.absolute(log_file), "a", encoding="utf-8")  # noqa: SIM115
        except OSError as cause:
            raise ConfigError(f"Cannot write to {cause.filename}: {cause.strerror}") from None
        if log:
            stack.enter_context(log)

        def write_log(line: str) -> None:
            if target := log or sys.stderr:  # A windowed app has no standard error.
                print(f"{line}\n", end="", file=target, flush=True)

        connection = Connection([Address(endpoint)], check_seconds(timeout) or DEFAULT_TIMEOUT)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(
            Supervisor(settings, options.supervisor, write_log, connection.shut_down).stop
        )
        return Client(connection, endpoint, stack.pop_all().close)


def shared(
    *,
    home: StrPath | None = None,
    idle_seconds: float = 300,
    timeout: float = DEFAULT_TIMEOUT,
    disk_cache: bool = True,
    standby: bool = False,
) -> Client:
    """Attach to this user's shared worker, which starts on demand. This returns at once.

    A worker that this client starts stops after `idle_seconds` with no client. Its config is
    `shared.toml` in the home folder, if that exists. With `standby`, it gets a second process that
    is ready to take over.

    The worker writes prompts and answers, as tokens and KV state, to `cache` in the home folder.
    They stay there after it stops, and `stoker cache clear` deletes them. With `disk_cache=False`,
    the client uses a second shared worker, which never writes them.
    """
    _check_flag("disk_cache", disk_cache)
    root = paths.find_home(home)
    options = read_config(path if (path := root / "shared.toml").exists() else None)
    options.supervisor.standby = _check_flag("standby", standby) or options.supervisor.standby
    env_endpoint = None if home else os.environ.get("STOKER_ENDPOINT")
    if disk_cache:
        endpoint = (
            paths.locate_endpoint(env_endpoint) if env_endpoint else paths.default_endpoint(root)
        )
    elif env_endpoint:
        raise ConfigError(
            "`disk_cache=False` cannot hold for the worker that STOKER_ENDPOINT names. Unset that"
            " variable, or set `cache.disk = false` in that worker's config and use `connect()`."
        )
    else:
        # Any app may start or restart the usual shared worker with its disk cache on, so a worker
        # without one needs its own endpoint.
        endpoint = paths.endpoint_in(root / "run", "memory")
        options.cache = msgspec.structs.replace(options.cache, disk=False)
    # A TCP endpoint has no lock file to coordinate a start, so only connect.
    if endpoint.startswith("tcp://"):
        return connect(endpoint, timeout=timeout)
    settings = options.for_own_worker(endpoint, root)
    # Wait at least a second, so that the worker does not exit before its first client connects.
    idle = max(min(check_seconds(idle_seconds, "idle_seconds") or 0, 2**31), 1)
    launcher = DaemonLauncher(
        msgspec.structs.replace(settings, idle_seconds=idle), options.supervisor
    )
    timeout = check_seconds(timeout) or DEFAULT_TIMEOUT
    return Client(Connection([Address(endpoint)], timeout, launcher.ensure_running), endpoint)


def connect(
    endpoint: str | Sequence[str] | None = None,
    *,
    key: StrPath | None = None,
    server_key: StrPath | Sequence[StrPath] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Client:
    """Attach to the worker at `endpoint`, at STOKER_ENDPOINT, or where `stoker serve` listens.

    This returns at once. With a list of endpoints, open calls fail over to the next worker when one
    is lost. `key` is this client's secret key. `server_key` is the workers' public key, or a list
    with one for each endpoint. A key is a file or Z85 text. `timeout` is how long a call waits
    while there is no worker.
    """
    addresses = find_addresses(endpoint, key, server_key)
    connection = Connection(addresses, check_seconds(timeout) or DEFAULT_TIMEOUT)
    return Client(connection, addresses[0].endpoint)


def find_addresses(
    endpoint: str | Sequence[str] | None,
    key: StrPath | None,
    server_key: StrPath | Sequence[StrPath] | None,
) -> list[Address]:
    if endpoint in (None, ""):
        endpoint = os.environ.get("STOKER_ENDPOINT") or paths.default_endpoint(paths.find_home())
    endpoints = _as_list(endpoint)
    if not endpoints or not all(isinstance(each, str) for each in endpoints):
        raise ConfigError(f"An endpoint is a string such as ipc://PATH, not {endpoint!r}")
    endpoints = [*map(paths.locate_endpoint, endpoints)]
    if not key and not server_key:
        return [*map(Address, endpoints)]
    if not key or not server_key:
        raise ConfigError("Give both `key`, this client's secret key, and `server_key`")
    secret, public = keys.read_secret(key), [*map(keys.read_public, _as_list(server_key))]
    if len(public) not in (1, len(endpoints)):
        raise ConfigError(f"There are {len(public)} server keys for {len(endpoints)} endpoints")
    return [Address(*each, secret) for each in zip(endpoints, cycle(public))]


def _check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"`{name}` must be True or False, not {value!r}")
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
