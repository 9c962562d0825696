"""Binds the socket so that only those who should can reach it."""

import ipaddress
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq

from stoker_engine.logs import log
from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import ADDRESS_SCHEME, Address, WorkerSettings

Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class Binding:
    endpoint: str
    remote: bool
    """Whether its clients may be other people, who must not name files on this machine."""
    release: Callable[[], None]


def bind(socket: Socket, settings: WorkerSettings) -> Binding:
    endpoint = settings.endpoint
    scheme, _, place = endpoint.partition("://")
    remote = settings.secret_key is not None
    with ExitStack() as stack:
        try:
            if settings.secret_key:
                _require_keys(socket, settings.secret_key, settings.allowed_clients, stack)
            if endpoint.startswith(ADDRESS_SCHEME) and not remote:
                _bind_behind_file(socket, _claim(Path(place), stack), stack)
            elif scheme == "ipc" and place:
                _bind_ipc(socket, Path(place), stack)
            elif scheme == "tcp":
                remote |= _bind_tcp(socket, place, protected=remote or settings.insecure)
                endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            else:
                raise ConfigError(f"Cannot bind {endpoint}: use ipc://PATH or tcp://HOST:PORT")
        except (zmq.ZMQError, OSError) as cause:
            reason = zmq.strerror(cause.errno) if cause.errno else cause
            raise ConfigError(f"Cannot bind {endpoint}: {reason}") from None
        return Binding(endpoint, remote, stack.pop_all().close)


def _bind_tcp(socket: Socket, place: str, *, protected: bool) -> bool:
    """Return whether other machines can reach it."""
    host, _, port = place.rpartition(":")
    if not host or not (port == "*" or (port.isdigit() and int(port) < 2**16)):
        raise ConfigError(f"Cannot bind tcp://{place}: use tcp://HOST:PORT, with a port to 65535")
    host = "127.0.0.1" if host == "localhost" else host
    try:
        exposed = not ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        exposed = True
    if exposed and not protected:
        raise ConfigError(
            f"tcp://{place} can be reached from other machines. Make keys with `stoker keygen`"
            " and pass --key and --allow, or pass --insecure."
        )
    socket.ipv6 = host.startswith("[")
    socket.bind(f"tcp://{host}:{port}")
    return exposed


def _bind_ipc(socket: Socket, path: Path, stack: ExitStack) -> None:
    if not zmq.has("ipc") or os.name == "nt":
        raise ConfigError("This system has no ipc sockets. Use tcp://127.0.0.1:PORT.")
    if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
        raise ConfigError(f"An ipc path can have {zmq.IPC_PATH_MAX_LEN} bytes at most: {path}")
    if str(path).startswith("@"):
        raise ConfigError(f"Any user can reach the abstract socket {path}. Give a file's path.")
    if path.exists() and not path.is_socket():  # ZeroMQ would delete it.
        raise ConfigError(f"Cannot bind ipc://{path}: a file that is no socket is there")
    _claim(path, stack)
    usual = os.umask(0o177)
    try:
        socket.bind(f"ipc://{path}")
    finally:
        os.umask(usual)


def _bind_behind_file(socket: Socket, path: Path, stack: ExitStack) -> None:
    """A loopback port is open to every user, so it takes keys that only this user can read."""
    server_public, server_secret = (key.decode() for key in zmq.curve_keypair())
    client_public, client_secret = (key.decode() for key in zmq.curve_keypair())
    _require_keys(socket, server_secret, [client_public], stack)
    socket.bind("tcp://127.0.0.1:*")
    address = Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), server_public, client_secret)
    partial = path.with_name(path.name + ".partial")
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(msgspec.json.encode(address))
    partial.replace(path)


def _claim(path: Path, stack: ExitStack) -> Path:
    """A second bind would take a live socket's path without a word, so it is locked first."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(f"{path}.lock", timeout=0, mode=0o600))
    except Timeout:
        raise ConfigError(f"Another worker is already running at {path}") from None
    stack.callback(path.unlink, missing_ok=True)
    return path


@dataclass(frozen=True)
class _AllowList:
    keys: Collection[str]

    def callback(self, domain: str, key: bytes) -> bool:
        return key.decode() in self.keys


def _require_keys(
    socket: Socket, secret_key: str, allowed: Collection[str], stack: ExitStack
) -> None:
    from zmq.auth.thread import ThreadAuthenticator

    authenticator = ThreadAuthenticator(socket.context, log=log.getChild("auth"))
    authenticator.configure_curve_callback("*", _AllowList(frozenset(allowed)))
    authenticator.start()
    stack.callback(authenticator.stop)
    socket.curve_secretkey = secret_key.encode()
    socket.curve_server = True
