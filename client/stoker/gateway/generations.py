"""The routes that use a model: from an HTTP request to a call on the worker."""

import time
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from stoker.config import Config
from stoker.core.call import Call, new_id
from stoker.core.connection import Connection
from stoker.core.wishes import Wishes
from stoker.gateway.answers import Answer
from stoker.gateway.bodies import AnyBody, BodyReader
from stoker.gateway.encoding import CompactEmbedding, CompactGeneration
from stoker.gateway.failures import Failure
from stoker.gateway.guards import ApiKeys, Caller
from stoker.gateway.metrics import Metrics
from stoker.gateway.quota import Allocation, Quota
from stoker.gateway.request_log import RequestLog
from stoker.gateway.upstream import Upstream
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.errors import StokerError
from stoker_protocol.options import ChatOptions
from stoker_protocol.requests import ChatCompletionRequest, CompletionRequest

KINDS: dict[str, type[AnyBody]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
}
# On a CPU, each message takes time from the model. Ten a second still read as a stream.
_GATHER_ALONE, _GATHER_AMONG_OTHERS = 0.05, 0.1


class Generations:
    def __init__(
        self,
        upstream: Upstream,
        config: Config,
        keys: ApiKeys,
        metrics: Metrics,
        requests: RequestLog,
    ) -> None:
        self._upstream, self._metrics, self._requests = upstream, metrics, requests
        self._limits = limits = config.limits
        self._bodies = BodyReader(limits, config.http.read_timeout_seconds)
        # The worker has these limits too, but requests also wait here before they reach one.
        self._queue = Quota(limits.max_queue, "open requests and choices", "max_queue", keys)
        self._memory = Quota(limits.max_queue_bytes, "buffered bytes", "max_queue_bytes", keys)
        self._id = new_id()
        self._open = 0
        metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, outcome = Request(scope, receive), time.monotonic(), "hung_up"
        request_id, client = new_id(), request.user.name
        self._open += 1
        try:
            with (
                Allocation(self._queue, client) as places,
                Allocation(self._memory, client) as memory,
            ):
                body = await self._admit(request, places, memory)
                outcome = await self._serve(request, request_id, body, memory, send)
        except StokerError as error:
            outcome = (failure := Failure.of(error)).outcome
            await failure.response_to(request_id)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open -= 1
            self._requests.record(scope, request_id, client, outcome, time.monotonic() - began)

    async def _admit(self, request: Request, places: Allocation, memory: Allocation) -> AnyBody:
        places.take(1)
        body, choices = await self._bodies.read(request, KINDS[request.scope["path"]], memory)
        if choices <= self._limits.max_n:  # More is no overload: the worker refuses it as invalid.
            places.take(choices - 1)
        return body

    async def _serve(
        self, request: Request, request_id: str, body: AnyBody, memory: Allocation, send: Send
    ) -> str:
        caller: Caller = request.user
        entry = await self._upstream.find(body.model, embeds=isinstance(body, EmbeddingRequest))
        body.model, options = entry.on_the_wire
        make = partial(self._call, body, options, caller, request_id)
        answer = Answer(make, request_id, entry.model_id, memory)
        try:
            await answer.send(
                partial(self._upstream.serve, body), request.scope, request.receive, send
            )
        finally:
            self._metrics.count_usage(caller.name, entry.model_id, answer.usage)
        return answer.outcome

    def _call(
        self,
        body: AnyBody,
        options: ChatOptions | None,
        caller: Caller,
        request_id: str,
        connection: Connection,
    ) -> Call[Any]:
        call: Call[Any]
        if isinstance(body, EmbeddingRequest):
            call = CompactEmbedding(connection, body, options)
        else:
            body.priority = body.priority or caller.priority
            wishes = Wishes(options={body.model or "": options})
            gather = _GATHER_ALONE if self._open == 1 else _GATHER_AMONG_OTHERS
            call = CompactGeneration(connection, body, wishes=wishes, gather_seconds=gather)
        call.uuid, call.client_id = request_id, f"{self._id}/{caller.name}"
        return call
