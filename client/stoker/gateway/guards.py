"""Who may use the gateway: which hosts and web pages, and which API keys."""

import hashlib
import hmac
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config import Http
from stoker.gateway.failures import Failure
from stoker_protocol.options import Priority

_OPEN_PATHS = ("/health", "/ready")


@dataclass(frozen=True)
class Caller:
    name: str = "anonymous"
    priority: Priority | None = None


class SiteGuard:
    """Keeps out web pages: directly by their Origin, and through DNS rebinding by their Host."""

    def __init__(self, app: ASGIApp, http: Http, *, exposed: bool) -> None:
        self._app = app
        self._exposed = exposed
        self._origins = http.cors_origins
        own = [_host_of(http.address or ""), *([socket.gethostname()] if exposed else [])]
        self._hosts = {name.lower() for name in ("localhost", *own, *http.allowed_hosts) if name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._check(Headers(scope=scope)) if scope["type"] == "http" else None
        await (failure.response if failure else self._app)(scope, receive, send)

    def _check(self, headers: Headers) -> Failure | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._knows(_host_of(host)):
            message = f"The host {host!r} is not allowed. The operator can pass --allow-host."
            return Failure(403, message, "host_not_allowed")
        allowed = (None, f"http://{host}", f"https://{host}", *self._origins)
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

    def __init__(self, app: ASGIApp, http: Http) -> None:
        """The keys are read from `http` for each request, as a reload replaces them."""
        self._app = app
        self._http = http

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["user"] = Caller()
        if self._http.keys and scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            scope["user"] = self._identify(Headers(scope=scope).get("authorization", ""))
        if scope["user"] is None:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return await Failure(401, message, "invalid_api_key").response(scope, receive, send)
        await self._app(scope, receive, send)

    def _identify(self, authorization: str) -> Caller | None:
        """Digests have one length, and all are compared, so the time taken tells nothing."""
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        found = [k for k in self._http.keys if hmac.compare_digest(_digest(k.key.encode()), given)]
        if not found or scheme.lower() != "bearer":
            return None
        return Caller(found[0].name, found[0].priority)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_of(authority: str) -> str:
    try:
        return "" if "@" in authority else urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
