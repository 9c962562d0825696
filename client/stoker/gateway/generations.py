"""The routes that use a model: from an HTTP request to a call on the worker."""

import time
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from stoker.core.call import Call, new_id
from stoker.core.connection import Connection
from stoker.core.generation import Generation
from stoker.core.tasks import Task
from stoker.core.wishes import Wishes
from stoker.gateway.answers import Answer
from stoker.gateway.failures import Failure
from stoker.gateway.guards import Caller
from stoker.gateway.metrics import Metrics
from stoker.gateway.upstream import Upstream
from stoker.logs import log
from stoker_protocol.codec import decode_body, too_large
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import OverloadedError, StokerError
from stoker_protocol.messages import Embed, EmbeddingParams
from stoker_protocol.options import ChatOptions
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.settings import Limits

KINDS: dict[str, type[Body | EmbeddingRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
}
# On a CPU, each message takes time from the model. Ten a second still read as a stream.
_GATHER_ALONE, _GATHER_AMONG_OTHERS = 0.05, 0.1


class Generations:
    def __init__(self, upstream: Upstream, metrics: Metrics, limits: Limits) -> None:
        self._upstream = upstream
        self._metrics = metrics
        self._limits = limits
        self._id = new_id()
        self._open = 0
        metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, outcome = Request(scope, receive), time.monotonic(), "hung_up"
        request_id, client, path = new_id(), request.user.name, scope["path"]
        self._open += 1
        try:
            outcome = await self._serve(request, request_id, send)
        except StokerError as error:
            outcome = (failure := Failure.of(error)).outcome
            (response := failure.response).headers["x-request-id"] = request_id
            await response(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open -= 1
            self._metrics.count_request(client, outcome)
            facts = {"request_id": request_id, "client": client, "path": path, "outcome": outcome}
            facts["seconds"] = round(time.monotonic() - began, 3)
            log.info("%s: %s %s: %s after %.2f s", *facts.values(), extra=facts)

    async def _serve(self, request: Request, request_id: str, send: Send) -> str:
        # The worker has this limit too, but requests also wait here while there is no worker.
        if self._open > (most := self._limits.max_queue):
            raise OverloadedError(f"The limit of {most} open requests is reached (max_queue)")
        caller: Caller = request.user
        body = decode_body(await self._read(request), KINDS[request.scope["path"]], self._limits)
        entry = await self._upstream.find(body.model, embeds=isinstance(body, EmbeddingRequest))
        body.model, options = entry.on_the_wire
        answer = Answer(
            partial(self._call, body, options, caller, request_id), request_id, entry.model_id
        )
        try:
            await answer.send(
                partial(self._upstream.serve, body), request.scope, request.receive, send
            )
        finally:
            self._metrics.count_usage(caller.name, entry.model_id, answer.usage)
        return answer.outcome

    def _call(
        self,
        body: Body | EmbeddingRequest,
        options: ChatOptions | None,
        caller: Caller,
        request_id: str,
        connection: Connection,
    ) -> Call[Any]:
        call: Call[Any]
        if isinstance(body, EmbeddingRequest):
            params = EmbeddingParams(body.model, options, request=body)
            call = Task(connection, Embed, params, CreateEmbeddingResponse)
        else:
            body.priority = body.priority or caller.priority
            wishes = Wishes(options={body.model or "": options})
            gather = _GATHER_ALONE if self._open == 1 else _GATHER_AMONG_OTHERS
            call = Generation(connection, body, wishes=wishes, gather_seconds=gather)
        call.uuid, call.client_id = request_id, f"{self._id}/{caller.name}"
        return call

    async def _read(self, request: Request) -> bytes:
        most, data = self._limits.max_frame_bytes, bytearray()
        if (declared := int(request.headers.get("content-length", 0))) > most:
            raise too_large(declared, most)
        async for block in request.stream():
            data += block
            if len(data) > most:
                raise too_large(len(data), most)
        return bytes(data)
