"""Answers a batch's requests with the gateway's own app, which it calls without a socket.

A line therefore takes the same body, and gets the same response, as a request over HTTP.
"""

import secrets
from collections.abc import Iterator

import anyio
import msgspec
from starlette.datastructures import Headers
from starlette.types import Message

from stoker.batch.output import BatchOutput, BatchResponse
from stoker.batch.requests import BatchRequest
from stoker.config.file import ApiKey, Config
from stoker.core.connection import Connection
from stoker.gateway.access import ApiKeys
from stoker.gateway.app import build_app
from stoker.gateway.worker_upstream import WorkerUpstream
from stoker_protocol.errors import AccessDeniedError, StokerError, WorkerUnavailableError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.settings import Limits

_RETRY_SECONDS = 1.0
# These are no fault of the request, so they stop the run and leave the request for the next one.
_FATAL_ERRORS = {403: AccessDeniedError, 503: WorkerUnavailableError}


class BatchRunner:
    """Sends requests to one model at background priority, and writes each answer as it comes."""

    def __init__(self, connection: Connection, model: CatalogueEntry, limits: Limits) -> None:
        key = ApiKey("batch", secrets.token_urlsafe(), priority="background")
        upstream = WorkerUpstream(connection, [model])
        self._app = build_app(upstream, Config(limits=limits), ApiKeys([key]), exposed=False)
        self._headers = Headers({"host": "localhost", "authorization": f"Bearer {key.key}"}).raw

    async def run(
        self, requests: Iterator[BatchRequest], output: BatchOutput, parallel: int
    ) -> None:
        failures: list[Exception] = []

        async def answer_requests() -> None:
            try:
                for request in requests:
                    response = await self._answer(request)
                    if not failures:  # A failed write may have left half a line.
                        output.append(request, response)
            except (StokerError, OSError) as error:
                failures.append(error)
                tasks.cancel_scope.cancel()

        async with self._app.router.lifespan_context(self._app), anyio.create_task_group() as tasks:
            for _ in range(parallel):
                tasks.start_soon(answer_requests)
        if failures:
            raise failures[0]

    async def _answer(self, request: BatchRequest) -> BatchResponse:
        response = await self._post(request)
        while response.status_code == 429:
            await anyio.sleep(_RETRY_SECONDS)
            response = await self._post(request)
        if error := _FATAL_ERRORS.get(response.status_code):
            raise error(msgspec.json.decode(response.body)["error"]["message"])
        return response

    async def _post(self, request: BatchRequest) -> BatchResponse:
        incoming: list[Message] = [{"type": "http.request", "body": request.body}]
        sent: list[Message] = []

        async def receive() -> Message:
            if not incoming:
                await anyio.sleep_forever()  # The app is listening for a disconnect.
            return incoming.pop()

        async def send(message: Message) -> None:
            sent.append(message)

        route = {"method": "POST", "path": request.url, "query_string": b""}
        await self._app({"type": "http", "headers": self._headers, **route}, receive, send)
        start, *blocks = sent
        body = msgspec.Raw(b"".join(each["body"] for each in blocks))
        return BatchResponse(start["status"], Headers(raw=start["headers"])["x-request-id"], body)
