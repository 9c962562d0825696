"""Local language models in a worker process. An answer keeps streaming when the worker dies.

The names in `__all__` are the public ones. The modules that they come from can change.
"""

from stoker.acting import Outcome
from stoker.aio import AsyncClient
from stoker.client import Client
from stoker.conversation.faces import AsyncConversation, Conversation
from stoker.core.generation import Token
from stoker.launch import connect, shared, spawn
from stoker.streams import AsyncStream, Stream
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
    Usage,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse
from stoker_protocol.errors import (
    AbortedError,
    AccessDeniedError,
    ConfigError,
    ContextWindowSizeExceededError,
    DownloadError,
    InternalError,
    InvalidAnswerError,
    InvalidRequestError,
    ModelChangedError,
    ModelLoadError,
    ModelNotFoundError,
    OverloadedError,
    PluginError,
    RequestTimeoutError,
    RequestTooLargeError,
    StateLostError,
    StokerError,
    StreamNotFoundError,
    WorkerCrashedError,
    WorkerUnavailableError,
)
from stoker_protocol.inventory import StoredModel
from stoker_protocol.results import GenerateProgress, ModelInfo, Progress, Status

__all__ = [
    "AbortedError",
    "AccessDeniedError",
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "ChatCompletion",
    "ChatCompletionChunk",
    "Client",
    "Completion",
    "CompletionChunk",
    "ConfigError",
    "ContextWindowSizeExceededError",
    "Conversation",
    "CreateEmbeddingResponse",
    "DownloadError",
    "GenerateProgress",
    "InternalError",
    "InvalidAnswerError",
    "InvalidRequestError",
    "ModelChangedError",
    "ModelInfo",
    "ModelLoadError",
    "ModelNotFoundError",
    "Outcome",
    "OverloadedError",
    "PluginError",
    "Progress",
    "RequestTimeoutError",
    "RequestTooLargeError",
    "StateLostError",
    "Status",
    "StokerError",
    "StoredModel",
    "Stream",
    "StreamNotFoundError",
    "Token",
    "Usage",
    "WorkerCrashedError",
    "WorkerUnavailableError",
    "connect",
    "shared",
    "spawn",
]
