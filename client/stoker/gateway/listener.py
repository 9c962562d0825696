"""Checks the HTTP address and opens its listening socket.

A service does this first, so that a wrong address is reported before any model is loaded. This
module must not import the web framework, which is slow to import.
"""

import ipaddress
import os
import socket

from stoker.config.file import Config
from stoker_protocol.errors import ConfigError

BACKLOG = 2048


def check_listener(config: Config) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """Check the address, TLS files and keys without binding. Return what to bind."""
    _check_tls(config.http.tls_cert, config.http.tls_key)
    family, address = _resolve(config.http.address or "")
    if is_exposed(address[0]) and not config.http.keys and not config.insecure:
        raise ConfigError(
            f"{config.http.address} can be reached from other machines. Set an API key with"
            " --api-key or STOKER_API_KEY, or pass --insecure."
        )
    return family, address


def open_listener(config: Config) -> socket.socket:
    family, address = check_listener(config)
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as cause:
        reason = os.strerror(cause.errno or 0)
        raise ConfigError(f"Cannot listen at {config.http.address}: {reason}") from None
    # Accepted sockets inherit this option. asyncio would set it only on a listener that it made.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_exposed(ip: str) -> bool:
    return not ipaddress.ip_address(ip).is_loopback


def _resolve(address: str) -> tuple[socket.AddressFamily, tuple[str, int]]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) >= 2**16 or "/" in host:
        raise ConfigError(f"Cannot listen at {address!r}: use HOST:PORT, such as 127.0.0.1:8080")
    host = "127.0.0.1" if host in ("", "localhost") else host.strip("[]")
    try:
        family, *_, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as cause:
        raise ConfigError(f"Cannot listen at {address}: {cause}") from None
    return family, (str(resolved[0]), int(port))


def _check_tls(certificate: str | None, key: str | None) -> None:
    if key and not certificate:
        raise ConfigError("A TLS key needs its certificate: pass --tls-cert")
    if certificate:
        import ssl

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as cause:
            raise ConfigError(f"Cannot use {certificate} and {key} for TLS: {cause}") from None
