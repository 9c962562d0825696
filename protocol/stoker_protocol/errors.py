"""The errors that cross the wire. A `throw` names one, and the client raises that class."""

from typing import Any


class StokerError(Exception):
    """The base of every error that Stoker raises. `details` holds machine-readable fields."""

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details


class InvalidRequestError(StokerError, ValueError):
    """The request is malformed, out of range or past a limit. Sending it again will not help."""


class ContextWindowSizeExceededError(InvalidRequestError):
    """The prompt leaves no room for an answer in the context window."""


class RequestTooLargeError(InvalidRequestError):
    """The request is larger than the worker's frame limit."""


class InvalidAnswerError(StokerError, ValueError):
    """`parse` got an answer that was cut short or does not match its type. See `details`."""


class ConfigError(StokerError, ValueError):
    """A config file, key file, endpoint or flag cannot be used."""


class AccessDeniedError(StokerError, PermissionError):
    """The worker does not allow this client, or does not allow it to do this."""


class ModelNotFoundError(StokerError, LookupError):
    """No file, repository or catalogue entry has this name."""


class DownloadError(StokerError, OSError):
    """The model could not be fetched or stored."""


class ModelLoadError(StokerError):
    """The model exists but is damaged, unsupported or too large."""


class ModelChangedError(StokerError):
    """A generation cannot resume, because the model's files have changed since it started."""


class StreamNotFoundError(StokerError, LookupError):
    """The worker has no such stream for this client. The client can resume it with a new Init."""


class AnswerNotFoundError(StokerError, LookupError):
    """No durable answer has this name. It may have expired or been deleted."""


class JournalError(StokerError, OSError):
    """The journal of durable answers is full, damaged or cannot be opened."""


class StateLostError(StokerError):
    """The worker's raw sequence does not match `position`. Send the whole sequence again."""


class PluginError(StokerError):
    """A plugin raised. The worker's log has the traceback."""


class AbortedError(StokerError):
    """The request was interrupted, or its client was closed."""


class OverloadedError(StokerError):
    """A queue is full. The same request may succeed later."""


class RequestTimeoutError(StokerError, TimeoutError):
    """The worker is alive, but the call made no progress within its timeout."""


class WorkerUnavailableError(StokerError, ConnectionError):
    """No worker answers, or the one that does is shutting down."""


class WorkerCrashedError(StokerError):
    """The worker died three times on this request, the last time while running it alone."""


class InternalError(StokerError):
    """The worker failed for a reason unrelated to the request. Its log has the traceback."""


def error_named(name: str, message: str, details: dict[str, Any]) -> StokerError:
    """Rebuild a thrown error. A name from a newer worker becomes a plain `StokerError`."""
    found = globals().get(name)
    known = isinstance(found, type) and issubclass(found, StokerError)
    error: StokerError = found(message) if known and found else StokerError(message)
    error.details = details
    return error
