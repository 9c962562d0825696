"""What an HTTP API implements in order to be served by the gateway.

An API only translates. Authentication, limits, crash recovery, logs and metrics are shared, in
`handler.py` and `access.py`. To add an API, write a module like `openai.py` and list it in
`app.APIS`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from urllib.parse import quote

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Scope

from stoker.gateway.history import results_with_images
from stoker.gateway.lenient import read_request
from stoker_protocol import errors
from stoker_protocol.codec import validate
from stoker_protocol.completions import ChatCompletion, Chunk, Completion, Usage
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.options import CatalogueEntry, ChatOptions
from stoker_protocol.requests import Body, ChatCompletionRequest, Message
from stoker_protocol.rerank import RerankRequest, RerankResponse
from stoker_protocol.results import DurableAnswer
from stoker_protocol.settings import Limits

S = TypeVar("S", bound=Struct)


@dataclass
class TokenCountRequest:
    """Asks how many tokens a chat's prompt has, and generates nothing."""

    model: str | None
    chat: ChatCompletionRequest


@dataclass
class TokenCount:
    """The result of a `TokenCountRequest`."""

    input_tokens: int


@dataclass
class Command:
    """A request that runs no model, such as a download. Its adapter does the work."""

    run: Callable[[], Awaitable[Any]]
    """Returns the response as a value to encode as JSON, or with `stream` as the last events."""
    stream: bool = False
    """Whether to send what `Adapter.keep_alive` returns, each second until `run` has ended."""


StokerRequest = Body | EmbeddingRequest | RerankRequest | TokenCountRequest
StokerResult = (
    ChatCompletion
    | Completion
    | CreateEmbeddingResponse
    | RerankResponse
    | TokenCount
    | DurableAnswer
)
"""A durable request that is not streamed gets its `DurableAnswer` as soon as it is journaled."""


def count_tokens(chat: ChatCompletionRequest) -> TokenCountRequest:
    return TokenCountRequest(chat.model, chat)


def journal_namespace(key_name: str) -> str:
    """The worker sees one identity for the whole gateway, so each API key gets a part of it."""
    return f"http/{key_name}"


class ReadTimeoutError(errors.StokerError):
    """An HTTP caller took too long to send its request."""


# The first class that matches is used, so a subclass comes before its base.
_STATUS_AND_CODE: dict[type[errors.StokerError], tuple[int, str | None]] = {
    errors.ContextWindowSizeExceededError: (400, "context_length_exceeded"),
    ReadTimeoutError: (408, "request_timeout"),
    errors.RequestTooLargeError: (413, "request_too_large"),
    errors.InvalidRequestError: (400, None),
    errors.AccessDeniedError: (403, "access_denied"),
    errors.ModelNotFoundError: (404, "model_not_found"),
    errors.AnswerNotFoundError: (404, "not_found"),
    errors.OverloadedError: (429, "rate_limit_exceeded"),
    errors.WorkerCrashedError: (500, "worker_crashed"),
    errors.InternalError: (500, "internal_error"),
    errors.PluginError: (500, "plugin_error"),
    errors.JournalError: (503, "journal_unavailable"),
    errors.ModelChangedError: (503, "model_changed"),
    errors.ModelLoadError: (503, "model_unavailable"),
    errors.DownloadError: (503, "model_unavailable"),
    errors.StokerError: (503, "worker_unavailable"),
}
_HEADERS_BY_CODE: dict[str | None, dict[str, str]] = {
    "rate_limit_exceeded": {"Retry-After": "1"},
    "request_timeout": {"Connection": "close"},
    "invalid_api_key": {"WWW-Authenticate": "Bearer"},
    # Without this header, OpenAI's SDKs would retry a request that crashes the worker.
    "worker_crashed": {"X-Should-Retry": "false"},
}
_MAX_INLINE_BYTES = 16 * 2**10
_MAX_ERROR_LENGTH = 8192  # An error can quote a caller's input, which can be megabytes long.

# Without `x-accel-buffering`, nginx would buffer the events.
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
IGNORED_HEADER = "x-stoker-ignored"
# These keep the header under 3 KiB, as nginx by default refuses a response with more than 4.
_MAX_IGNORED_NAMES, _MAX_IGNORED_NAME_LENGTH = 32, 80


@dataclass
class HttpError:
    """A failed request, before an API has given it a body."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.message, self.param = _truncate(self.message), self.param and _truncate(self.param)

    @classmethod
    def of(cls, error: errors.StokerError) -> Self:
        status, code = next(v for base, v in _STATUS_AND_CODE.items() if isinstance(error, base))
        return cls(status, error.message, code, error.details.get("param"), error.details)

    @property
    def outcome(self) -> str:
        """The label of this error in the log and the metrics."""
        return self.code or "invalid_request"


class Adapter(ABC):
    """Translates one HTTP request and its response. Each request has its own, to hold state."""

    stream_type = "text/event-stream; charset=utf-8"
    tool_image_path = "messages.content.image_url"
    """The name for `ignore` of an image in a tool's result."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.headers = {"x-request-id": request_id}
        """Sent with the response, whether that is a result, a stream or an error."""
        self.model = ""
        """The model's name for HTTP callers. The handler sets it after `parse`."""
        self.ignored: list[str] = []
        """What `ignore` was given, escaped and shortened for a header or the log."""
        self.origins: dict[str, str] = {}
        """Where the body has a part of the translated chat, by that part's path or its field."""
        self.tool_images: list[Message] = []
        """The chat's tool results that have an image."""
        self.client = ""
        """The name of the caller's API key. The handler sets it before `parse`."""
        self.load_options: ChatOptions | None = None
        """What the request needs of the loaded model, on top of the operator's options."""
        self.journal_metadata: str | None = None
        """What the journal keeps with a durable request's answer."""
        self.usage: Callable[[], Usage] = lambda: Usage.of(0, 0)
        """Returns the usage so far. The prompt is counted once a worker has tokenised it."""

    def ignore(self, *names: str) -> None:
        """Tell the caller, and the log, about parts of the request that have no effect.

        A name is a field's path without indices, or `tools.TYPE` for a hosted tool.
        """
        for name in names:
            if len(self.ignored) > _MAX_IGNORED_NAMES:
                return
            escaped = quote(name[:_MAX_IGNORED_NAME_LENGTH], safe="$", errors="replace")
            if (escaped := escaped[:_MAX_IGNORED_NAME_LENGTH] or '""') not in self.ignored:
                self.ignored.append(escaped if len(self.ignored) < _MAX_IGNORED_NAMES else "...")
                self.headers[IGNORED_HEADER] = ", ".join(self.ignored)

    def ignore_unknown(
        self, fields: Mapping[str, object], known: Container[str], prefix: str = ""
    ) -> None:
        """Call `ignore` for each field that is neither known nor null."""
        self.ignore(*(prefix + k for k, v in fields.items() if k not in known and v is not None))

    def origin_of(self, path: str) -> str:
        """Return the path in the body that a path in the translated chat comes from."""
        return self.origins.get(path) or self.origins.get(path.partition("[")[0], path)

    def read_request(self, fields: dict[str, Any], kind: type[S]) -> S:
        """Return the request that fields in the form of OpenAI's API mean."""
        request = read_request(fields, kind, self.ignore)
        if isinstance(request, ChatCompletionRequest):
            self.tool_images = results_with_images(request.messages)
        return request

    def read_object(
        self, fields: Mapping[str, Any], kind: type[S], path: str = "", inert: tuple[str, ...] = ()
    ) -> S:
        """Validate the JSON object at this path of the body. A null value means unset.

        A field that `kind` lacks is reported to `ignore`, unless it is one of the `inert` ones.
        """
        prefix = path and re.sub(r"\[\d+\]", "", path) + "."
        self.ignore_unknown(fields, kind.__struct_encode_fields__ + inert, prefix)
        try:
            return validate({name: v for name, v in fields.items() if v is not None}, kind)
        except errors.InvalidRequestError as error:
            if not path:
                raise
            param = ".".join(filter(None, [path, error.details["param"]]))
            raise errors.InvalidRequestError(f"{path}: {error.message}", param=param) from None

    async def fetch_references(self, data: bytes) -> None:  # noqa: B027
        """Fetch whatever `parse` will need for this body from a worker."""

    def may_be_slow(self, data: bytes) -> bool:
        """Whether to call `parse` for this body on another thread."""
        return len(data) > _MAX_INLINE_BYTES

    @abstractmethod
    def parse(self, data: bytes, limits: Limits) -> StokerRequest | Command:
        """Translate the HTTP body, or raise a `StokerError`. This may run on another thread."""

    async def prepare(self, request: StokerRequest, entry: CatalogueEntry) -> StokerRequest:
        """Adjust the request to the model that will answer it."""
        return request

    @abstractmethod
    def response(self, result: StokerResult) -> object:
        """Return the body of an unstreamed response, as a value to encode as JSON."""

    @abstractmethod
    def events(self, chunk: Chunk) -> bytes:
        """Return a chunk's stream events. The last chunk is the one that has `usage`."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Return what to send when a stream has been silent for a second. It may be empty."""

    def streams_error(self, error: HttpError) -> bool:
        """Whether to send this error as `error_event`, even if no status has been sent yet."""
        return False

    @abstractmethod
    def error_event(self, error: HttpError) -> bytes:
        """Return what ends a stream that fails after its status has been sent."""


class UnstreamedAdapter(Adapter):
    """The adapter of a route that never streams."""

    def events(self, chunk: Chunk) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b""

    def error_event(self, error: HttpError) -> bytes:
        return b""


def bearer_tokens(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [token.strip()] if scheme.lower() == "bearer" else []


@dataclass(frozen=True)
class Api:
    """One HTTP API: its routes, the body of its errors, and where its clients put their key."""

    prefix: str
    """A path belongs to the API with the longest prefix that matches it."""
    adapters: Mapping[str, Callable[[str], Adapter]]
    """For each POST path that runs a model, what makes an adapter from a request id."""
    error_body: Callable[[HttpError], object]
    routes: list[Route] = field(default_factory=list)
    """The routes that run no model, such as the list of models."""
    read_keys: Callable[[Headers], list[str]] = bearer_tokens
    """Returns the keys in a request. One valid key is enough."""
    claims: Callable[[Scope], bool] = lambda _: False
    """Whether a request belongs to this API, though its path lacks the prefix."""

    def error_response(
        self, error: HttpError, headers: Mapping[str, str] | None = None
    ) -> JSONResponse:
        headers = {**_HEADERS_BY_CODE.get(error.code, {}), **(headers or {})}
        return JSONResponse(self.error_body(error), error.status, headers)


def _truncate(text: str) -> str:
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}...{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="replace").decode()  # UTF-8 cannot hold a lone surrogate.
