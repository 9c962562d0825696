"""Which endpoints a worker may bind."""

import ipaddress

from stoker_protocol.errors import ConfigError
from stoker_protocol.settings import WorkerSettings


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
