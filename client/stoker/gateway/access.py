"""Decides who may use the gateway, by API key and by the Host and Origin headers."""

import hashlib
import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.file import ApiKey, HttpConfig
from stoker.core.call import new_id
from stoker.core.logs import log
from stoker.gateway.adapter import HttpError
from stoker.gateway.telemetry import Telemetry
from stoker_protocol.options import Priority

_PUBLIC_PATHS = ("/health", "/ready")


@dataclass(frozen=True)
class Caller:
    """The owner of an API key. Where no key is required, all callers are `anonymous`."""

    name: str = "anonymous"
    priority: Priority | None = None


class AccessMiddleware:
    """Refuses and records each request for which `check` returns an error."""

    def __init__(
        self, app: ASGIApp, check: Callable[[Scope], HttpError | None], telemetry: Telemetry
    ) -> None:
        self._app, self._check, self._telemetry = app, check, telemetry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (error := self._check(scope)):
            self._telemetry.record_denial(scope, request_id := new_id(), Caller.name, error)
            app = scope["api"].error_response(error, {"x-request-id": request_id})
        await app(scope, receive, send)


class ApiKeys:
    """The valid API keys. After there has been one, a key is required until a restart."""

    def __init__(self, keys: list[ApiKey]) -> None:
        self._required = False
        self.replace(keys)

    def __len__(self) -> int:
        return len(self._callers)

    def replace(self, keys: list[ApiKey]) -> None:
        # Keys are looked up by digest, so that the time of a lookup reveals nothing about a key.
        self._callers = {_digest(k.key.encode()): Caller(k.name, k.priority) for k in keys}
        self._required |= bool(keys)
        if self._required and not keys:
            log.warning(
                "No API key is left, so every HTTP caller is refused. Add a key and reload, or"
                " restart to serve without keys."
            )

    def check(self, scope: Scope) -> HttpError | None:
        """Set `scope["user"]` to the request's `Caller`, or return a 401."""
        if not self._required or scope["path"] in _PUBLIC_PATHS:
            scope["user"] = Caller()
            return None
        keys = scope["api"].read_keys(Headers(scope=scope))
        callers = (self._callers.get(_digest(key.encode("latin-1"))) for key in keys)
        scope["user"] = next(filter(None, callers), None)
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return None if scope["user"] else HttpError(401, message, "invalid_api_key")


class SitePolicy:
    """Blocks foreign web pages by their Origin header, and DNS rebinding by the Host header."""

    def __init__(self, http: HttpConfig, *, exposed: bool) -> None:
        self._exposed = exposed
        self._origins = http.cors_origins
        own = [_host_of(http.address or ""), *([socket.gethostname()] if exposed else [])]
        self._hosts = {name.lower() for name in ("localhost", *own, *http.allowed_hosts) if name}

    def check(self, scope: Scope) -> HttpError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._allows_host(_host_of(host)):
            message = f"The host {host!r} is not allowed. The operator can pass --allow-host."
            return HttpError(403, message, "host_not_allowed")
        allowed = (None, f"http://{host.lower()}", f"https://{host.lower()}", *self._origins)
        if origin not in allowed and "*" not in self._origins:
            message = f"The origin {origin!r} is not allowed. The operator can pass --cors-origin."
            return HttpError(403, message, "origin_not_allowed")
        return None

    def _allows_host(self, host: str) -> bool:
        if host in self._hosts or "*" in self._hosts:
            return True
        try:
            return ipaddress.ip_address(host).is_loopback or self._exposed
        except ValueError:
            return False


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_of(authority: str) -> str:
    try:
        host = None if "@" in authority else urlsplit(f"//{authority}").hostname
        return (host or "").rstrip(".")
    except ValueError:
        return ""
