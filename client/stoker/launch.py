"""The ways to get a client."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from stoker import keys, places
from stoker.client import Client
from stoker.config import read_config
from stoker.core.arguments import seconds
from stoker.core.connection import Connection
from stoker.places import StrPath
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
) -> Client:
    """Start a private, supervised worker. This returns at once, and calls wait for the worker.

    The worker's log goes to `log_file`, or else to standard error. `timeout` is how long a call
    waits while there is no worker. `config` is a config file, or a mapping of the same shape.
    `plugins` are modules, or .py files, for the worker to load.
    """
    chosen = read_config(config)
    chosen.offline |= offline
    chosen.plugins += [plugins] if isinstance(plugins, str) else [os.fspath(p) for p in plugins]
    chosen.key, chosen.allow = None, []  # Like `bind`, these are for a worker that others reach.
    root = places.find_home(home)
    folder = places.private_folder(root)
    endpoint = places.endpoint_in(folder)
    settings = chosen.for_worker(endpoint, root, supervised=True, cache_in=folder)
    places.sweep_private_folders(root)
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            log = log_file and open(places.absolute(log_file), "a", encoding="utf-8")  # noqa: SIM115
        except OSError as cause:
            raise ConfigError(f"Cannot write to {cause.filename}: {cause.strerror}") from None
        if log:
            stack.enter_context(log)

        def write_log(line: str) -> None:
            if target := log or sys.stderr:  # A windowed app has no standard error.
                print(line, file=target, flush=True)

        connection = Connection(Address(endpoint), seconds(timeout) or DEFAULT_TIMEOUT)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(Supervisor(settings, chosen.supervisor, write_log, connection.shut).stop)
        return Client(connection, endpoint, stack.pop_all().close)


def connect(
    endpoint: str | None = None,
    *,
    key: StrPath | None = None,
    server_key: StrPath | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Client:
    """Attach to the worker at `endpoint`, at STOKER_ENDPOINT, or where `stoker serve` listens.

    This returns at once. `key` is this client's secret key and `server_key` the worker's public
    one, each as a file or as Z85 text. `timeout` is how long a call waits while there is no worker.
    """
    address = find_address(endpoint, key, server_key)
    return Client(Connection(address, seconds(timeout) or DEFAULT_TIMEOUT), address.endpoint)


def find_address(endpoint: str | None, key: StrPath | None, server_key: StrPath | None) -> Address:
    endpoint = endpoint or os.environ.get("STOKER_ENDPOINT")
    endpoint = endpoint or places.default_endpoint(places.find_home())
    if not isinstance(endpoint, str):
        raise ConfigError(f"An endpoint is a string such as ipc://PATH, not {endpoint!r}")
    if key and server_key:
        return Address(endpoint, keys.read_public(server_key), keys.read_secret(key))
    if key or server_key:
        raise ConfigError("Give both `key`, this client's secret key, and `server_key`")
    return Address(endpoint)
