"""What an HTTP API implements in order to be served by the gateway.

An API only translates. Authentication, limits, crash recovery, logs and metrics are shared, in
`handler.py` and `access.py`. To add an API, write a module like `openai.py` and list it in
`app.APIS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Route

from stoker_protocol import errors
from stoker_protocol.completions import ChatCompletion, Chunk, Completion
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.requests import Body
from stoker_protocol.settings import Limits

StokerRequest = Body | EmbeddingRequest
StokerResult = ChatCompletion | Completion | CreateEmbeddingResponse


class ReadTimeoutError(errors.StokerError):
    """An HTTP caller took too long to send its request."""


# The first class that matches is used, so a subclass comes before its base.
_STATUS_AND_CODE: dict[type[errors.StokerError], tuple[int, str | None]] = {
    errors.ContextWindowSizeExceededError: (400, "context_length_exceeded"),
    ReadTimeoutError: (408, "request_timeout"),
    errors.RequestTooLargeError: (413, "request_too_large"),
    errors.InvalidRequestError: (400, None),
    errors.ModelNotFoundError: (404, "model_not_found"),
    errors.OverloadedError: (429, "rate_limit_exceeded"),
    errors.WorkerCrashedError: (500, "worker_crashed"),
    errors.InternalError: (500, "internal_error"),
    errors.PluginError: (500, "plugin_error"),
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
_MAX_ERROR_LENGTH = 8192  # An error can quote a caller's input, which can be megabytes long.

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

    def __post_init__(self) -> None:
        self.message, self.param = _truncate(self.message), self.param and _truncate(self.param)

    @classmethod
    def of(cls, error: errors.StokerError) -> Self:
        status, code = next(v for base, v in _STATUS_AND_CODE.items() if isinstance(error, base))
        return cls(status, error.message, code, error.details.get("param"))

    @property
    def outcome(self) -> str:
        """The label of this error in the log and the metrics."""
        return self.code or "invalid_request"


class Adapter(ABC):
    """Translates one HTTP request and its response. Each request has its own, to hold state."""

    stream_type = "text/event-stream; charset=utf-8"

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.headers = {"x-request-id": request_id}
        """Sent with the response, whether that is a result, a stream or an error."""
        self.model = ""
        """The model's name for HTTP callers. The handler sets it after `parse`."""
        self.ignored: list[str] = []
        """What `ignore` was given, escaped and shortened for a header or the log."""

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

    @abstractmethod
    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        """Translate the HTTP body, or raise a `StokerError`. This may run on another thread."""

    @abstractmethod
    def response(self, result: StokerResult) -> object:
        """Return the body of an unstreamed response, as a value to encode as JSON."""

    @abstractmethod
    def events(self, chunk: Chunk) -> bytes:
        """Return a chunk's stream events. The last chunk is the one that has `usage`."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Return what to send when a stream has been silent for a second. It may be empty."""

    @abstractmethod
    def error_event(self, error: HttpError) -> bytes:
        """Return what ends a stream that fails after its status has been sent."""


def bearer_token(headers: Headers) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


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
    read_key: Callable[[Headers], str | None] = bearer_token

    def error_response(
        self, error: HttpError, headers: Mapping[str, str] | None = None
    ) -> JSONResponse:
        headers = {**_HEADERS_BY_CODE.get(error.code, {}), **(headers or {})}
        return JSONResponse(self.error_body(error), error.status, headers)


def _truncate(text: str) -> str:
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}...{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="replace").decode()  # UTF-8 cannot hold a lone surrogate.
