"""Stoker's errors, in OpenAI's shape and with its statuses."""

from dataclasses import dataclass, field

from starlette.responses import JSONResponse

from stoker_protocol import errors

_LONGEST_TEXT = 8192  # An error can quote a caller's input, which can be megabytes long.


class ReadTimeoutError(errors.StokerError):
    """An HTTP caller has taken too long to send its request."""


_KINDS: dict[type[errors.StokerError], tuple[int, str | None]] = {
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
_HEADERS = {
    "rate_limit_exceeded": {"Retry-After": "1"},
    "request_timeout": {"Connection": "close"},
    "invalid_api_key": {"WWW-Authenticate": "Bearer"},
    # OpenAI's SDKs obey this. Without it, they would send the request that kills workers again.
    "worker_crashed": {"X-Should-Retry": "false"},
}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: errors.StokerError) -> "Failure":
        status, code = next(kind for base, kind in _KINDS.items() if isinstance(error, base))
        return cls(status, error.message, code, error.details.get("param"))

    @property
    def outcome(self) -> str:
        return self.code or "invalid_request"

    @property
    def body(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        message, param = _shortened(self.message), self.param and _shortened(self.param)
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(
            self.body, self.status, self.headers | _HEADERS.get(self.code or "", {})
        )

    def response_to(self, request_id: str) -> JSONResponse:
        (response := self.response).headers["x-request-id"] = request_id
        return response


def _shortened(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}...{text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="replace").decode()
