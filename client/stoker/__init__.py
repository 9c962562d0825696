"""Local language models in a worker process. An answer keeps streaming when the worker dies.

The names in `__all__` are the public ones. The modules that they come from can change.
"""

# Type checkers treat this as true. Importing it from `typing` would slow the command's start-up.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stoker.api.async_client import AsyncClient
    from stoker.api.client import Client
    from stoker.api.conversation import AsyncConversation, Conversation
    from stoker.api.launch import connect, shared, spawn
    from stoker.api.streams import AsyncStream, Stream
    from stoker.api.suspension import AsyncSuspensionHold, SuspensionHold
    from stoker.api.tool_loop import Outcome
    from stoker.core.generation import Token
    from stoker.core.worker_state import WorkerState
    from stoker.structured.typed_output import Partial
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
        AnswerNotFoundError,
        ConfigError,
        ContextWindowSizeExceededError,
        DownloadError,
        InternalError,
        InvalidAnswerError,
        InvalidRequestError,
        JournalError,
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
    from stoker_protocol.rerank import RerankResponse
    from stoker_protocol.results import (
        DeviceUse,
        DurableAnswer,
        GenerateProgress,
        LoadPlan,
        ModelDetails,
        ModelInfo,
        Progress,
        Status,
        StoredModel,
        Suspension,
    )

__all__ = [
    "AbortedError",
    "AccessDeniedError",
    "AnswerNotFoundError",
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "AsyncSuspensionHold",
    "ChatCompletion",
    "ChatCompletionChunk",
    "Client",
    "Completion",
    "CompletionChunk",
    "ConfigError",
    "ContextWindowSizeExceededError",
    "Conversation",
    "CreateEmbeddingResponse",
    "DeviceUse",
    "DownloadError",
    "DurableAnswer",
    "GenerateProgress",
    "InternalError",
    "InvalidAnswerError",
    "InvalidRequestError",
    "JournalError",
    "LoadPlan",
    "ModelChangedError",
    "ModelDetails",
    "ModelInfo",
    "ModelLoadError",
    "ModelNotFoundError",
    "Outcome",
    "OverloadedError",
    "Partial",
    "PluginError",
    "Progress",
    "RequestTimeoutError",
    "RequestTooLargeError",
    "RerankResponse",
    "StateLostError",
    "Status",
    "StokerError",
    "StoredModel",
    "Stream",
    "StreamNotFoundError",
    "Suspension",
    "SuspensionHold",
    "Token",
    "Usage",
    "WorkerCrashedError",
    "WorkerState",
    "WorkerUnavailableError",
    "connect",
    "shared",
    "spawn",
]

_MODULES = (
    "stoker.api.tool_loop",
    "stoker.api.async_client",
    "stoker.api.client",
    "stoker.api.conversation",
    "stoker.core.generation",
    "stoker.core.worker_state",
    "stoker.api.launch",
    "stoker.api.streams",
    "stoker.api.suspension",
    "stoker.structured.typed_output",
    "stoker_protocol.completions",
    "stoker_protocol.embeddings",
    "stoker_protocol.errors",
    "stoker_protocol.rerank",
    "stoker_protocol.results",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        """Import the API on first use, so that the command can set its Ctrl-C handler early."""
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        for module in map(import_module, _MODULES):
            globals().update({each: vars(module)[each] for each in __all__ if each in vars(module)})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
