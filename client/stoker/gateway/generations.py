"""The routes that use a model: from an HTTP request to a call on the worker."""

import time
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from stoker.core.call import Call, new_id
from stoker.core.connection import Connection
from stoker.core.courier import log
from stoker.core.generation import Generation
from stoker.core.tasks import Task
from stoker.core.wishes import Wishes
from stoker.gateway.answers import Answer
from stoker.gateway.failures import Failure
from stoker.gateway.guards import Caller
from stoker.gateway.menu import Menu, on_the_wire
from stoker.gateway.metrics import Metrics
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
    def __init__(
        self, connection: Connection, menu: Menu, metrics: Metrics, limits: Limits
    ) -> None:
        self._connection = connection
        self._menu = menu
        self._metrics = metrics
        self._limits = limits
        self._id = new_id()
        self._open = 0
        metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, outcome = Request(scope, receive), time.monotonic(), "hung_up"
        self._open += 1
        try:
            outcome = await self._serve(request, send)
        except StokerError as error:
            outcome = (failure := Failure.of(error)).outcome
            await failure.response(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open -= 1
            self._metrics.count_request(request.user.name, outcome)
            seconds = time.monotonic() - began
            log.info("%s %s: %s after %.2f s", request.user.name, scope["path"], outcome, seconds)

    async def _serve(self, request: Request, send: Send) -> str:
        # The worker has this limit too, but requests also wait here while there is no worker.
        if self._open > (most := self._limits.max_queue):
            raise OverloadedError(f"The limit of {most} open requests is reached (max_queue)")
        caller: Caller = request.user
        body = decode_body(await self._read(request), KINDS[request.scope["path"]], self._limits)
        entry = await self._menu.find(body.model, embeds=isinstance(body, EmbeddingRequest))
        call = self._call(body, *on_the_wire(entry), caller)
        call.client_id = f"{self._id}/{caller.name}"
        self._connection.submit(call)
        answer = Answer(call, entry.model_id)
        try:
            await answer.send(request.scope, request.receive, send)
        finally:
            self._metrics.count_usage(caller.name, entry.model_id, answer.usage)
        return answer.outcome

    def _call(
        self, body: Body | EmbeddingRequest, model: str, options: ChatOptions | None, caller: Caller
    ) -> Call[Any]:
        body.model = model
        if isinstance(body, EmbeddingRequest):
            params = EmbeddingParams(model, options, request=body)
            return Task(self._connection, Embed, params, CreateEmbeddingResponse)
        body.priority = body.priority or caller.priority
        return Generation(
            self._connection,
            body,
            wishes=Wishes(options={model: options}),
            gather_seconds=_GATHER_ALONE if self._open == 1 else _GATHER_AMONG_OTHERS,
        )

    async def _read(self, request: Request) -> bytes:
        most, data = self._limits.max_frame_bytes, bytearray()
        if (declared := int(request.headers.get("content-length", 0))) > most:
            raise too_large(declared, most)
        async for block in request.stream():
            data += block
            if len(data) > most:
                raise too_large(len(data), most)
        return bytes(data)
