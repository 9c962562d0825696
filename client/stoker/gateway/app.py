"""Assembles the gateway's ASGI app from its APIs, its monitoring routes and its middleware."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.file import Config
from stoker.gateway import anthropic, ollama, openai, rerank
from stoker.gateway.access import AccessMiddleware, ApiKeys, SitePolicy
from stoker.gateway.adapter import IGNORED_HEADER, Api, HttpError
from stoker.gateway.handler import RequestHandler
from stoker.gateway.responses import api as responses
from stoker.gateway.telemetry import Telemetry
from stoker.gateway.upstream import Upstream
from stoker_protocol.errors import StokerError

# Anthropic's list of models comes first, because it passes on the requests that are not its own.
APIS = (
    anthropic.build_api,
    ollama.build_api,
    openai.build_api,
    rerank.build_api,
    responses.build_api,
)


def build_app(
    upstream: Upstream,
    config: Config,
    keys: ApiKeys,
    *,
    exposed: bool,
    api_builders: Sequence[Callable[[Upstream], Api]] = APIS,
) -> Starlette:
    """`exposed` says whether other machines can reach the app."""
    apis = [build(upstream) for build in api_builders]
    telemetry = Telemetry(worker_gauges=upstream.is_single_worker)
    handler = RequestHandler(upstream, config, keys, telemetry)

    async def health(_: Request) -> Response:
        return JSONResponse(
            {"status": "alive"} | ({"suspended": True} if upstream.suspended else {})
        )

    async def ready(request: Request) -> Response:
        if reason := await upstream.why_not_ready():
            return _api_of(request).error_response(HttpError(503, reason, "not_ready"))
        return JSONResponse({"status": "ready"})

    async def metrics(_: Request) -> Response:
        text = telemetry.render_metrics(await upstream.status(), upstream.restarts)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(upstream.maintain)
            yield
            tasks.cancel_scope.cancel()

    return Starlette(
        routes=[
            *(Route(path, handler, methods=["POST"]) for api in apis for path in api.adapters),
            *(route for api in apis for route in api.routes),
            Route("/health", health),
            Route("/ready", ready),
            Route("/metrics", metrics),
        ],
        middleware=[
            Middleware(ApiMiddleware, apis),
            Middleware(AccessMiddleware, SitePolicy(config.http, exposed=exposed).check, telemetry),
            # CORS comes before the key check, because a browser's preflight carries no key.
            Middleware(
                CORSMiddleware,
                allow_origins=config.http.cors_origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["retry-after", "x-request-id", "x-should-retry", IGNORED_HEADER],
            ),
            Middleware(AccessMiddleware, keys.check, telemetry),
        ],
        exception_handlers=dict.fromkeys([HTTPException, StokerError, Exception], _on_exception),
        lifespan=lifespan,
    )


class ApiMiddleware:
    """Sets `scope["api"]` to the API that a request's path belongs to."""

    def __init__(self, app: ASGIApp, apis: list[Api]) -> None:
        self._app = app
        self._apis = sorted(apis, key=lambda api: len(api.prefix), reverse=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, apis = scope.get("path", ""), self._apis
        scope["api"] = next(api for api in apis if path.startswith(api.prefix) or api.claims(scope))
        await self._app(scope, receive, send)


def _api_of(request: Request) -> Api:
    api: Api = request.scope["api"]
    return api


async def _on_exception(request: Request, error: Exception) -> Response:
    respond = _api_of(request).error_response
    if isinstance(error, StokerError):
        return respond(HttpError.of(error))
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}"
        return respond(HttpError(error.status_code, message), error.headers)
    message = "The gateway failed. Its log has the traceback."
    return respond(HttpError(500, message, "internal_error"))
