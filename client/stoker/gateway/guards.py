"""Who may use the gateway: which hosts and web pages, and which API keys."""

import hashlib
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config import ApiKey, Http
from stoker.gateway.failures import Failure
from stoker.gateway.request_log import RequestLog
from stoker.logs import log
from stoker_protocol.options import Priority

_OPEN_PATHS = ("/health", "/ready")
_BAD_KEY = Failure(
    401,
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
    "invalid_api_key",
)


@dataclass(frozen=True)
class Caller:
    name: str = "anonymous"
    priority: Priority | None = None


class ApiKeys:
    """The keys that are valid now. Once there has been one, a key is required until a restart."""

    def __init__(self, keys: list[ApiKey]) -> None:
        self._required = False
        self.replace(keys)

    def __len__(self) -> int:
        return len(self._callers)

    def replace(self, keys: list[ApiKey]) -> None:
        self._callers = {_digest(k.key.encode()): Caller(k.name, k.priority) for k in keys}
        self._required |= bool(keys)
        if self._required and not keys:
            log.warning(
                "No API key is left, so every HTTP caller is refused. Add a key and reload, or"
                " restart to serve without keys."
            )

    def identify(self, authorization: str) -> Caller | None:
        """Only digests are compared, so the time taken tells nothing about a key."""
        if not self._required:
            return Caller()
        scheme, _, key = authorization.partition(" ")
        found = self._callers.get(_digest(key.strip().encode("latin-1")))
        return found if scheme.lower() == "bearer" else None


class SiteGuard:
    """Keeps out web pages: directly by their Origin, and through DNS rebinding by their Host."""

    def __init__(self, app: ASGIApp, http: Http, requests: RequestLog, *, exposed: bool) -> None:
        self._app = app
        self._requests = requests
        self._exposed = exposed
        self._origins = http.cors_origins
        own = [_host_of(http.address or ""), *([socket.gethostname()] if exposed else [])]
        self._hosts = {name.lower() for name in ("localhost", *own, *http.allowed_hosts) if name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._check(Headers(scope=scope)) if scope["type"] == "http" else None
        app = self._requests.deny(scope, Caller.name, failure) if failure else self._app
        await app(scope, receive, send)

    def _check(self, headers: Headers) -> Failure | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._knows(_host_of(host)):
            message = f"The host {host!r} is not allowed. The operator can pass --allow-host."
            return Failure(403, message, "host_not_allowed")
        allowed = (None, f"http://{host.lower()}", f"https://{host.lower()}", *self._origins)
        if origin not in allowed and "*" not in self._origins:
            message = f"The origin {origin!r} is not allowed. The operator can pass --cors-origin."
            return Failure(403, message, "origin_not_allowed")
        return None

    def _knows(self, host: str) -> bool:
        if host in self._hosts or "*" in self._hosts:
            return True
        try:
            return ipaddress.ip_address(host).is_loopback or self._exposed
        except ValueError:
            return False


class KeyGuard:
    """Puts the request's `Caller` in its scope, as `user`."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, requests: RequestLog) -> None:
        self._app, self._keys, self._requests = app, keys, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            scope["user"] = self._keys.identify(Headers(scope=scope).get("authorization", ""))
            if scope["user"] is None:
                app = self._requests.deny(scope, Caller.name, _BAD_KEY)
        await app(scope, receive, send)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_of(authority: str) -> str:
    try:
        host = None if "@" in authority else urlsplit(f"//{authority}").hostname
        return (host or "").rstrip(".")
    except ValueError:
        return ""
