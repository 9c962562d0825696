"""OpenAI's API: chat completions, text completions, embeddings and the list of models."""

import time
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stoker.gateway.adapter import Adapter, Api, HttpError, StokerRequest, StokerResult
from stoker.gateway.upstream import Upstream
from stoker_protocol.codec import decode_body
from stoker_protocol.completions import Chunk
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import ChatCompletionRequest, CompletionRequest
from stoker_protocol.settings import Limits

_DONE = b"data: [DONE]\n\n"


def build_api(upstream: Upstream) -> Api:
    created = int(time.time())

    async def describe(entry: CatalogueEntry) -> dict[str, object]:
        model = {"id": entry.model_id, "object": "model", "created": created, "owned_by": "stoker"}
        if info := await upstream.model_info(entry):
            # Clients look for the size under OpenRouter's name, or under vLLM's.
            model["context_length"] = model["max_model_len"] = info.context_size
            model["capabilities"] = info.capabilities
        return model

    async def list_models(_: Request) -> Response:
        models = [await describe(each) for each in await upstream.models()]
        return JSONResponse({"object": "list", "data": models})

    async def retrieve_model(request: Request) -> Response:
        return JSONResponse(await describe(await upstream.find_model(request.path_params["name"])))

    return Api(
        prefix="",  # Paths that belong to no other API get OpenAI's errors.
        adapters={
            "/v1/chat/completions": partial(OpenAIAdapter, ChatCompletionRequest),
            "/v1/completions": partial(OpenAIAdapter, CompletionRequest),
            "/v1/embeddings": partial(OpenAIAdapter, EmbeddingRequest),
        },
        error_body=error_body,
        routes=[Route("/v1/models", list_models), Route("/v1/models/{name:path}", retrieve_model)],
    )


class OpenAIAdapter(Adapter):
    """Has little to translate, because Stoker's own requests and results have OpenAI's shape."""

    def __init__(self, request_type: type[StokerRequest], request_id: str) -> None:
        super().__init__(request_id)
        self._request_type = request_type
        self._include_usage = False

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        request = decode_body(data, self._request_type, limits)
        self._include_usage = not isinstance(request, EmbeddingRequest) and request.include_usage
        return request

    def response(self, result: StokerResult) -> object:
        result.model = self.model
        return result

    def events(self, chunk: Chunk) -> bytes:
        event = msgspec.structs.asdict(chunk)
        event["model"] = self.model
        event["choices"] = [*map(msgspec.structs.asdict, chunk.choices)]
        for choice in event["choices"]:
            del choice["tokens"]  # Stoker's own field, which a client needs only to resume.
        if not self._include_usage:
            del event["usage"]
        return _event(event) + _DONE if chunk.usage else _event(event)

    def keep_alive(self) -> bytes:
        return b": working\n\n"

    def error_event(self, error: HttpError) -> bytes:
        return _event(error_body(error)) + _DONE


def error_body(error: HttpError) -> object:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def _event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
