"""Binds the socket, and restricts who can connect with file permissions or CURVE keys."""

import os
import socket as sockets
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import zmq

from stoker_engine.runtime.logs import log
from stoker_protocol.errors import ConfigError
from stoker_protocol.files import write_private
from stoker_protocol.settings import Address, WorkerSettings, check_endpoint

Socket = zmq.Socket[bytes]

_LOCK_TIMEOUT_SECONDS = 0.2  # `shared()` takes the lock for a moment, to see whether it is free.


@dataclass(frozen=True)
class Binding:
    """A bound endpoint."""

    endpoint: str
    remote: bool
    """Whether clients may be other people, who must not be able to name files on this machine."""
    allowed_keys: set[str]
    """The public keys of the allowed clients. A change to this set takes effect at once."""
    release: Callable[[], None]
    restore_file: Callable[[], None]
    """Creates the socket file or address file again, if it has been deleted."""
    on_listening: Callable[[int], None]
    """Takes the descriptor of each listening socket that ZeroMQ reports."""


class ListenerStore:
    """Keeps the listening socket open from one worker to the next.

    A client that reconnects just after a crash then waits in that socket's queue, and is accepted
    as soon as the next worker is there. The descriptor is kept as an unread message in a socket
    pair, which the supervisor holds open and gives to each worker.
    """

    def __init__(self, descriptors: tuple[int, int] | None, path: Path | None) -> None:
        """`path` is the socket's file, if it has one."""
        self._ends = [sockets.socket(fileno=each) for each in descriptors or ()]
        self._path = path
        for end in self._ends:
            end.setblocking(False)

    def bind(self, socket: Socket, endpoint: str) -> None:
        """Bind to the last worker's listening socket, or else to a new one."""
        if (descriptor := self._take()) is None:
            socket.bind(endpoint)
            return
        socket.use_fd = descriptor
        socket.bind(endpoint)
        socket.use_fd = -1

    def keep(self, descriptor: int) -> None:
        if sys.platform != "win32" and self._ends:
            sockets.send_fds(self._ends[0], [self._file_id()], [descriptor])

    def _take(self) -> int | None:
        if sys.platform != "win32" and self._ends:
            with suppress(BlockingIOError):
                file_id, [descriptor], *_ = sockets.recv_fds(self._ends[1], 64, 1)
                if file_id == self._file_id():
                    return descriptor
                os.close(descriptor)  # Its file is gone, so no client can reach it.
        return None

    def _file_id(self) -> bytes:
        with suppress(OSError):
            return b"%d" % self._path.stat().st_ino if self._path else b"no file"
        return b"deleted"


def bind(socket: Socket, settings: WorkerSettings) -> Binding:
    endpoint, allowed = settings.endpoint, set(settings.allowed_clients)
    scheme, _, place = endpoint.partition("://")
    remote = check_endpoint(settings) or settings.secret_key is not None
    restore_file = _nothing
    # With an address file, each worker has a new port and new keys.
    descriptors = None if scheme == "file" else settings.listener_store
    store = ListenerStore(descriptors, Path(place) if scheme == "ipc" else None)
    with ExitStack() as stack:
        try:
            if settings.secret_key:
                _require_keys(socket, settings.secret_key, allowed, stack)
            if scheme == "file":
                restore_file = _bind_with_address_file(
                    socket, settings.address_host, Path(place), stack
                )
            elif scheme == "ipc":
                restore_file = _bind_ipc(socket, Path(place), store, stack)
            else:
                socket.ipv6 = place.startswith("[")
                store.bind(socket, endpoint.replace("://localhost:", "://127.0.0.1:"))
                endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        except (zmq.ZMQError, OSError) as cause:
            reason = zmq.strerror(cause.errno) if cause.errno else cause
            raise ConfigError(f"Cannot bind {endpoint}: {reason}") from None
        return Binding(endpoint, remote, allowed, stack.pop_all().close, restore_file, store.keep)


def _bind_ipc(
    socket: Socket, path: Path, store: ListenerStore, stack: ExitStack
) -> Callable[[], None]:
    if not zmq.has("ipc") or os.name == "nt":
        raise ConfigError("This system has no ipc sockets. Use tcp://127.0.0.1:PORT.")
    if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
        raise ConfigError(f"An ipc path can have {zmq.IPC_PATH_MAX_LEN} bytes at most: {path}")
    if str(path).startswith("@"):
        raise ConfigError(f"Any user can reach the abstract socket {path}. Give a file's path.")
    if path.exists() and not path.is_socket():  # ZeroMQ would delete it.
        raise ConfigError(f"Cannot bind ipc://{path}: a file that is no socket is there")

    def create() -> None:
        previous_umask = os.umask(0o177)
        try:
            store.bind(socket, f"ipc://{path}")
        finally:
            os.umask(previous_umask)

    return _claim_path(path, create, stack)


def _bind_with_address_file(
    socket: Socket, host: str, path: Path, stack: ExitStack
) -> Callable[[], None]:
    """Any user can reach a TCP port, so require new keys, in a file that only this user reads."""
    server_public, server_secret = (key.decode() for key in zmq.curve_keypair())
    client_public, client_secret = (key.decode() for key in zmq.curve_keypair())
    _require_keys(socket, server_secret, [client_public], stack)
    socket.ipv6 = ":" in host
    socket.bind(f"tcp://[{host}]:*" if socket.ipv6 else f"tcp://{host}:*")
    address = Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), server_public, client_secret)
    return _claim_path(path, partial(write_private, path, [msgspec.json.encode(address)]), stack)


def _claim_path(path: Path, create: Callable[[], None], stack: ExitStack) -> Callable[[], None]:
    """Lock the path and create its file. Return the function that restores a deleted file.

    The lock is needed because ZeroMQ silently takes over the path of a socket that is in use.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = Path(f"{path}.lock")
    try:
        stack.enter_context(FileLock(lock, timeout=_LOCK_TIMEOUT_SECONDS, mode=0o600))
    except Timeout:
        raise ConfigError(f"Another worker is already running at {path}") from None
    held = lock.stat()

    def if_still_ours(action: Callable[[], None]) -> None:
        """If the lock file was deleted, the path may belong to another worker by now."""
        with suppress(OSError, zmq.ZMQError):
            if os.path.samestat(lock.stat(), held):
                action()

    stack.callback(if_still_ours, path.unlink)
    create()
    return lambda: None if os.path.exists(path) else if_still_ours(create)


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class _AllowList:
    """Tells pyzmq's authenticator whether a client's key is allowed."""

    keys: Collection[str]

    def callback(self, domain: str, key: bytes) -> bool:
        return key.decode() in self.keys


def _require_keys(
    socket: Socket, secret_key: str, allowed: Collection[str], stack: ExitStack
) -> None:
    from zmq.auth.thread import ThreadAuthenticator

    authenticator = ThreadAuthenticator(socket.context, log=log.getChild("auth"))
    authenticator.configure_curve_callback("*", _AllowList(allowed))
    authenticator.start()
    stack.callback(authenticator.stop)
    socket.curve_secretkey = secret_key.encode()
    socket.curve_server = True
