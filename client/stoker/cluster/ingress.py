"""The ingress: a gateway that runs each request on a replica, and resumes it on another."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
import msgspec
import uvicorn
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.applications import Starlette

from stoker.cluster.replica import Lease
from stoker.config.file import Config
from stoker.core.connection import Connection
from stoker.gateway.access import ApiKeys
from stoker.gateway.adapter import StokerRequest
from stoker.gateway.app import build_app
from stoker.gateway.listener import open_listener
from stoker.gateway.server import uvicorn_config
from stoker.gateway.upstream import Attempt, Upstream, fetch_status, ids_only
from stoker_protocol.errors import OverloadedError, WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import ChatCompletionRequest, GenerationRequest
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import Address

_CONNECT_TIMEOUT = 1.0
_READY_TIMEOUT = 2.0
_MAX_ATTEMPTS = 100
_PROMPT_PREFIX_LENGTH = 256  # Text completions are routed by this much of their prompt.


class Ingress:
    """The Ray Serve deployment that serves the gateway's routes."""

    async def __init__(self, replicas: Any, config: Config) -> None:  # type: ignore[misc]
        keys = ApiKeys(config.http.keys)
        self._app = build_app(ClusterUpstream(replicas, config), config, keys, exposed=True)
        # Ray's proxy buffers a response for a slow reader. This port applies backpressure instead.
        if config.http.address:
            server = uvicorn.Server(uvicorn_config(self._app, config.http))
            self._serving = asyncio.create_task(server.serve([open_listener(config)]))

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app


class ClusterUpstream(Upstream):
    """The cluster's replicas, of which each request leases one."""

    def __init__(self, handle: Any, config: Config) -> None:
        self._handle = handle.options(stream=True, method_name="lease")
        self._models = ids_only(config.models)
        self._timeout = config.http.worker_timeout_seconds
        self._connections: dict[Address, Connection] = {}

    async def models(self) -> list[CatalogueEntry]:
        return self._models

    async def model_info(self, entry: CatalogueEntry) -> ModelInfo | None:
        if not self._infos:
            await self.why_not_ready()  # This takes a lease, which describes the models.
        return await super().model_info(entry)

    async def run(self, body: StokerRequest, attempt: Attempt) -> None:
        """When a worker is lost, lease another replica and resume the request there."""
        session = await anyio.to_thread.run_sync(_session_id, body)
        for _ in range(_MAX_ATTEMPTS):
            try:
                async with self._lease(session, self._timeout) as connection:
                    return await attempt(connection)
            except BackPressureError:
                raise OverloadedError("Every replica is full, and so is the queue") from None
            except TimeoutError:
                raise OverloadedError(f"No replica has had room for {self._timeout:g} s") from None
            except (WorkerUnavailableError, RayError, RayServeException):
                session = None  # Ray may still route this session to the lost replica.
        raise WorkerUnavailableError(f"No replica has answered in {_MAX_ATTEMPTS} attempts")

    async def why_not_ready(self) -> str | None:
        for connection in list(self._connections.values()):
            if connection.responsive and await _is_ready(connection):
                return None
        try:
            async with self._lease(None, _READY_TIMEOUT) as connection:
                return None if await _is_ready(connection) else "No replica is ready"
        except (TimeoutError, RayError, RayServeException):
            return "No replica answers"

    @asynccontextmanager
    async def _lease(self, session: str | None, seconds: float) -> AsyncIterator[Connection]:
        leases = self._handle.options(session_id=session or "").remote()
        try:
            with anyio.fail_after(seconds):
                lease: Lease = await anext(leases)
            self._infos = lease.models
            connection = self._connections.get(lease.address) or self._connect(lease.address)
            try:
                yield connection
            except WorkerUnavailableError:
                self._drop(lease.address)
                raise
        finally:
            leases.cancel()

    def _connect(self, address: Address) -> Connection:
        connection = self._connections[address] = Connection([address], _CONNECT_TIMEOUT)
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        connection.subscribe("lost", partial(call_soon, self._drop, address))
        return connection

    def _drop(self, address: Address) -> None:
        if connection := self._connections.pop(address, None):
            self.restarts += 1
            error = WorkerUnavailableError("The replica's worker has gone")
            asyncio.get_running_loop().run_in_executor(None, connection.shut_down, error)


async def _is_ready(connection: Connection) -> bool:
    status = await fetch_status(connection)
    return status is not None and status.ready


def _session_id(body: StokerRequest) -> str | None:
    """Hash what a chat's turns share, so that they all reach the same replica's prefix cache."""
    if not isinstance(body, GenerationRequest):
        return None
    prefix: object
    if isinstance(body, ChatCompletionRequest):
        first_user = next((i for i, each in enumerate(body.messages) if each.role == "user"), 0)
        prefix = body.messages[: first_user + 1]
    else:
        prefix = body.prompts[0][:_PROMPT_PREFIX_LENGTH]
    return hashlib.sha256(msgspec.msgpack.encode([body.model, prefix])).hexdigest()
