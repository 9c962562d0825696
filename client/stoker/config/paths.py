"""Resolves local paths: Stoker's home, its endpoints, and models and plugins given by path."""

import os
import re
import shutil
import socket
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import zmq

from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import ADDRESS_SCHEME, PluginSpec

StrPath = str | os.PathLike[str]


def find_home(given: StrPath | None = None) -> Path:
    if not (chosen := given or os.environ.get("STOKER_HOME")):
        import platformdirs

        chosen = platformdirs.user_data_dir("stoker", appauthor=False)
    return absolute(chosen)


def absolute(path: StrPath, base: StrPath = ".") -> Path:
    return Path(os.path.abspath(os.path.join(base, os.path.expanduser(path))))


def default_endpoint(home: Path) -> str:
    return endpoint_in(home / "run")


def endpoint_in(folder: Path, name: str = "worker") -> str:
    """Return an ipc endpoint, or an address file if ipc is unavailable or the path is too long."""
    path = folder / f"{name}.sock"
    if os.name != "nt" and zmq.has("ipc") and len(os.fsencode(path)) <= zmq.IPC_PATH_MAX_LEN:
        return f"ipc://{path}"
    return f"{ADDRESS_SCHEME}{folder / name}.json"


def private_folder(home: Path) -> Path:
    """Return a new path for a private worker's socket and disk cache."""
    return home / "run" / f"{_pid_namespace_id()}-{os.getpid()}-{os.urandom(2).hex()}"


def sweep_private_folders(home: Path) -> None:
    """Remove the private folders of apps that were killed before they could clean up."""
    for folder in (home / "run").glob(f"{_pid_namespace_id()}-*-*"):
        import psutil

        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(folder.name.split("-")[1])):
                shutil.rmtree(folder)


def _pid_namespace_id() -> str:
    """Identify this host and PID namespace, since containers can share a home but not PIDs."""
    name = socket.gethostname()
    with suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(name.encode()):08x}"


def locate_model(name: str, base: StrPath = ".") -> str:
    """Make a local model's path absolute, because the worker's working directory may differ."""
    if "\0" in name:
        return name
    path = absolute(name, base)
    checkpoint = str(path).rpartition(":")[0]
    is_local = (
        name.startswith(("./", "../", "~"))
        or os.path.isfile(path)
        or any(os.path.isfile(f"{each}/config.json") for each in (path, checkpoint) if each)
    )
    return str(path) if is_local else name


def locate_plugin(name: str) -> PluginSpec:
    """Find the folder that holds a plugin, because the worker has a different `sys.path`."""
    from importlib.machinery import PathFinder

    if name.endswith(".py"):
        if not (path := absolute(name)).is_file():
            raise ConfigError(f"There is no plugin file {path}")
        return PluginSpec(path.stem, str(path.parent))
    folders = (os.path.abspath(each) for each in (*sys.path, "."))
    matches = (each for each in folders if PathFinder.find_spec(name.partition(".")[0], [each]))
    return PluginSpec(name, next(matches, None))


def locate_endpoint(endpoint: str, base: StrPath = ".") -> str:
    """Expand `~` in a socket's path, and make it absolute."""
    scheme, _, path = endpoint.partition("://")
    if scheme in ("ipc", "file") and path and not path.startswith("@"):
        return f"{scheme}://{absolute(path, base)}"
    return endpoint


def connectable_endpoint(bound: str) -> str:
    """Replace a wildcard bind address with the loopback address, which can be connected to."""
    return re.sub(r"^tcp://(\*|0\.0\.0\.0|\[::\]):", "tcp://127.0.0.1:", bound)
