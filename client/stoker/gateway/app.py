"""The gateway's routes, behind its guards."""

from collections.abc import AsyncIterator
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

from stoker.config import Config
from stoker.gateway.failures import Failure
from stoker.gateway.generations import KINDS, Generations
from stoker.gateway.guards import ApiKeys, KeyGuard, SiteGuard
from stoker.gateway.metrics import Metrics
from stoker.gateway.request_log import RequestLog
from stoker.gateway.upstream import Upstream
from stoker_protocol.errors import StokerError


def build_app(upstream: Upstream, config: Config, keys: ApiKeys, *, exposed: bool) -> Starlette:
    metrics = Metrics(one_worker=upstream.is_one_worker)
    requests = RequestLog(metrics)
    generations = Generations(upstream, config, keys, metrics, requests)

    async def list_models(_: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": [*map(upstream.describe, await upstream.entries())]}
        )

    async def retrieve_model(request: Request) -> Response:
        return JSONResponse(upstream.describe(await upstream.find(request.path_params["name"])))

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(_: Request) -> Response:
        if why := await upstream.why_not_ready():
            return Failure(503, why, "not_ready").response
        return JSONResponse({"status": "ready"})

    async def scrape(_: Request) -> Response:
        text = metrics.render(await upstream.status(), upstream.restarts)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(upstream.maintain)
            yield
            tasks.cancel_scope.cancel()

    return Starlette(
        routes=[
            *(Route(path, generations, methods=["POST"]) for path in KINDS),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", retrieve_model),
            Route("/health", health),
            Route("/ready", ready),
            Route("/metrics", scrape),
        ],
        middleware=[
            Middleware(SiteGuard, config.http, requests, exposed=exposed),
            Middleware(
                CORSMiddleware,
                allow_origins=config.http.cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["retry-after", "x-request-id", "x-should-retry"],
            ),
            Middleware(KeyGuard, keys, requests),
        ],
        exception_handlers=dict.fromkeys([HTTPException, StokerError, Exception], _fail),
        lifespan=lifespan,
    )


async def _fail(request: Request, error: Exception) -> Response:
    if isinstance(error, StokerError):
        return Failure.of(error).response
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}"
        return Failure(error.status_code, message, headers=dict(error.headers or {})).response
    return Failure(500, "The gateway failed. Its log has the traceback.", "internal_error").response
