"""Takes the gateway's port first of all, so that a mistake shows before any model is loaded."""

import ipaddress
import os
import socket
import sys

from stoker.config import Config
from stoker_protocol.errors import ConfigError

BACKLOG = 2048
_WANTED_FILES = 10_240  # The most that every macOS allows.


def check_port(config: Config) -> tuple[socket.AddressFamily, tuple[str, int]]:
    _check_tls(config.http.tls_cert, config.http.tls_key)
    family, place = _resolve(config.http.address or "")
    if is_exposed(place[0]) and not config.http.keys and not config.insecure:
        raise ConfigError(
            f"{config.http.address} can be reached from other machines. Set an API key with"
            " --api-key or STOKER_API_KEY, or pass --insecure."
        )
    return family, place


def open_port(config: Config) -> socket.socket:
    (family, place), address = check_port(config), config.http.address
    try:
        port = socket.create_server(place, family=family, backlog=BACKLOG)
    except OSError as cause:
        raise ConfigError(f"Cannot listen at {address}: {os.strerror(cause.errno or 0)}") from None
    # Accepted sockets inherit this, and asyncio sets it only on those that it made itself.
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return port


def raise_file_limit() -> int:
    """Each connection is a file, and a shell's limit is below `max_queue`. Returns the limit."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (wanted := min(hard, _WANTED_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
    return max(soft, wanted)


def is_exposed(ip: str) -> bool:
    return not ipaddress.ip_address(ip).is_loopback


def _resolve(address: str) -> tuple[socket.AddressFamily, tuple[str, int]]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) >= 2**16 or "/" in host:
        raise ConfigError(f"Cannot listen at {address!r}: use HOST:PORT, such as 127.0.0.1:8080")
    host = "127.0.0.1" if host in ("", "localhost") else host.strip("[]")
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as cause:
        raise ConfigError(f"Cannot listen at {address}: {cause}") from None
    return family, (str(place[0]), int(port))


def _check_tls(certificate: str | None, key: str | None) -> None:
    if key and not certificate:
        raise ConfigError("A TLS key needs its certificate: pass --tls-cert")
    if certificate:
        import ssl

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as cause:
            raise ConfigError(f"Cannot use {certificate} and {key} for TLS: {cause}") from None
