"""Converts host names and web origins, as people type them, to the form that clients send."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}


def canonical_host(given: str) -> str:
    """Take the host from a name, HOST:PORT or a URL. Raises ValueError if there is none."""
    if (text := given.strip()) == "*":
        return text
    try:
        with suppress(ValueError):  # Without brackets, a URL parser cannot read an IPv6 address.
            return str(ipaddress.ip_address(text))
        return _ascii_host(urlsplit(text if "://" in text else f"//{text}").hostname).rstrip(".")
    except ValueError as cause:
        raise ValueError(f"The allowed host {given!r} cannot be used: {cause}") from None


def canonical_origin(given: str) -> str:
    """Return the `Origin` header that this site's pages send. Raises ValueError if none would."""
    try:
        return _origin(given.strip())
    except ValueError as cause:
        raise ValueError(f"The CORS origin {given!r} cannot be used: {cause}") from None


def _origin(text: str) -> str:
    if text in ("*", "null", "file://"):
        return text
    if "://" not in text:
        raise ValueError(f"it needs a scheme, as in https://{text} or http://{text}")
    url = urlsplit(text)
    host = _ascii_host(url.hostname)
    if url.scheme in _DEFAULT_PORTS:
        port = "" if url.port in (None, _DEFAULT_PORTS[url.scheme]) else f":{url.port}"
        origin = f"{url.scheme}://[{host}]{port}" if ":" in host else f"{url.scheme}://{host}{port}"
    else:  # Browsers keep the case of an app's or an extension's own origin.
        origin = f"{url.scheme}://{url.netloc}"
    if url.path.strip("/") or url.query or url.fragment:
        raise ValueError(f"an origin has no path. To allow the whole site, give {origin}")
    return origin


def _ascii_host(host: str | None) -> str:
    if host and ":" in host:
        return str(ipaddress.ip_address(host))
    if host and "*" in host:
        raise ValueError("`*` is supported only alone, so list each name")
    name = (host or "").encode("idna").decode()
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("it must hold exactly one host name, such as app.example.com")
    return name
