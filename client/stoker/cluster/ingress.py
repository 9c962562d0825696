"""The gateway, in front of whichever replica Ray picks. It holds what a resume needs."""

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
from stoker.config import Config
from stoker.core.connection import Connection
from stoker.gateway.app import build_app
from stoker.gateway.guards import ApiKeys
from stoker.gateway.port import open_port
from stoker.gateway.server import server_config
from stoker.gateway.upstream import Attempt, Upstream, by_id, status_of
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.errors import OverloadedError, WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import Body, ChatCompletionRequest
from stoker_protocol.settings import Address

_SECONDS_TO_CONNECT = 1.0
_SECONDS_TO_BE_READY = 2.0
_ATTEMPTS = 100
_OPENING = 256


class Ingress:
    async def __init__(self, replicas: Any, config: Config) -> None:  # type: ignore[misc]
        keys = ApiKeys(config.http.keys)
        self._app = build_app(Replicas(replicas, config), config, keys, exposed=True)
        if config.http.address:  # Ray's proxy buffers for a slow reader, where this port waits.
            server = uvicorn.Server(server_config(self._app, config.http))
            self._serving = asyncio.create_task(server.serve([open_port(config)]))

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app


class Replicas(Upstream):
    def __init__(self, handle: Any, config: Config) -> None:
        super().__init__()
        self._handle = handle.options(stream=True, method_name="lease")
        self._entries = by_id(config.models)
        self._patience = config.http.worker_timeout_seconds
        self._connections: dict[Address, Connection] = {}

    async def entries(self) -> list[CatalogueEntry]:
        return self._entries

    async def serve(self, body: Body | EmbeddingRequest, attempt: Attempt) -> None:
        """A connection ends with its worker. The next attempt replays, wherever Ray sends it."""
        conversation = await anyio.to_thread.run_sync(_conversation_of, body)
        for _ in range(_ATTEMPTS):
            try:
                async with self._leased(conversation, self._patience) as connection:
                    return await attempt(connection)
            except BackPressureError:
                raise OverloadedError("Every replica is full, and so is the queue") from None
            except TimeoutError:
                raise OverloadedError(f"No replica has had room for {self._patience:g} s") from None
            except (WorkerUnavailableError, RayError, RayServeException):
                conversation = None  # Ray may not know yet that its usual replica has gone.
        raise WorkerUnavailableError(f"No replica has answered in {_ATTEMPTS} attempts")

    async def why_not_ready(self) -> str | None:
        for connection in list(self._connections.values()):
            if connection.responsive and await _is_ready(connection):
                return None
        try:
            async with self._leased(None, _SECONDS_TO_BE_READY) as connection:
                return None if await _is_ready(connection) else "No replica is ready"
        except (TimeoutError, RayError, RayServeException):
            return "No replica answers"

    @asynccontextmanager
    async def _leased(self, conversation: str | None, seconds: float) -> AsyncIterator[Connection]:
        leases = self._handle.options(session_id=conversation or "").remote()
        try:
            with anyio.fail_after(seconds):
                lease: Lease = await anext(leases)
            self._embedders = set(lease.embedders)
            connection = self._connections.get(lease.address) or self._connect(lease.address)
            try:
                yield connection
            except WorkerUnavailableError:
                self._drop(lease.address)
                raise
        finally:
            leases.cancel()

    def _connect(self, address: Address) -> Connection:
        connection = self._connections[address] = Connection([address], _SECONDS_TO_CONNECT)
        post = asyncio.get_running_loop().call_soon_threadsafe
        connection.subscribe("lost", partial(post, self._drop, address))
        return connection

    def _drop(self, address: Address) -> None:
        if connection := self._connections.pop(address, None):
            self.restarts += 1
            ending = WorkerUnavailableError("The replica's worker has gone")
            asyncio.get_running_loop().run_in_executor(None, connection.shut, ending)


async def _is_ready(connection: Connection) -> bool:
    status = await status_of(connection)
    return status is not None and status.ready


def _conversation_of(body: Body | EmbeddingRequest) -> str | None:
    """What stays the same from turn to turn: the messages up to the first question."""
    if isinstance(body, EmbeddingRequest):
        return None
    opening: object
    if isinstance(body, ChatCompletionRequest):
        asked = next((at for at, each in enumerate(body.messages) if each.role == "user"), 0)
        opening = body.messages[: asked + 1]
    else:
        opening = body.prompts[0][:_OPENING]
    return hashlib.sha256(msgspec.msgpack.encode([body.model, opening])).hexdigest()
