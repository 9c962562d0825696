"""What the worker's replies hold, other than OpenAI's objects.

What the model store tells of a model.

What a worker's owner is told of its clients' work.
"""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from stoker_protocol.options import ModelType

PROTOCOL_VERSION = 1

Stage = Literal["download", "import", "load", "queue", "prefill"]
C = TypeVar("C")


class CamelStruct(Struct, rename="camel"):
    """Its keys are camelCase on the wire. Unknown ones are skipped, so the protocol can grow."""


class ErrorInfo(CamelStruct):
    name: str
    message: str
    details: dict[str, Any]


class Progress(CamelStruct, omit_defaults=True):
    progress: float
    """From 0 to 1 within the stage."""
    time_elapsed: float
    text: str
    stage: Stage
    model_id: str
    completed: int | None = None
    total: int | None = None


class GenerateProgress(CamelStruct):
    step: int
    current_message: str


class HeartbeatInfo(CamelStruct, omit_defaults=True):
    """Only `protocol` is sure to be in every version's."""

    protocol: int
    worker_id: str = ""
    lease_seconds: float = 0.0
    max_frame_bytes: int = 0
    draining: bool = False
    last_worker_stopped: bool = False
    """Whether the worker that the client asked about was stopped from outside."""


class ModelInfo(CamelStruct):
    model_id: str
    digest: str
    context_size: int
    device: str
    gpu_layers: int
    warnings: list[str]
    model_type: ModelType
    memory_bytes: int
    """Of its weights and its context."""
    stored_id: str | None = None
    """Its id in the store. A remote client is not told."""
    aliases: list[str] = []
    """In the reply to a `reload`, the canonical names that mean the same as `model_id`."""


class StreamInfo(CamelStruct):
    seed: int
    created: int
    digest: str
    context_size: int
    prompt_tokens: int
    model_id: str


class ChunkBatch(CamelStruct, Generic[C]):
    chunks: list[C]
    done: bool


class QueueStatus(CamelStruct):
    """Choices, by what they are doing."""

    running: int
    waiting: int
    paused: int


class Counters(CamelStruct):
    """Totals since this worker process started."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    steps: int = 0
    preemptions: int = 0
    loads: int = 0
    tiles_encoded: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    step_seconds: float = 0.0
    model_seconds: float = 0.0
    """The part of `step_seconds` that llama.cpp took."""


class Status(CamelStruct):
    pid: int
    worker_id: str
    device: str
    gpu_backends: list[str]
    """Those that llama.cpp was built with, whether or not they found a device."""
    models: list[ModelInfo]
    memory_budget: int
    catalogue: list[str]
    """The models that the operator named."""
    ready: bool
    """Whether all of those are loaded."""
    clients: int
    streams: int
    """Generations that have not ended."""
    queue: QueueStatus
    counters: Counters


class StoredModel(CamelStruct):
    id: str
    """A name by which the model can be loaded, described and deleted."""
    size: int
    """Bytes that get loaded, the projector included. An estimate until a checkpoint is imported.

    In a list, an unfinished download has the bytes that it takes on disk.
    """
    stored: bool
    download_size: int
    """Bytes still to fetch."""
    path: str | None = None
    modified: int | None = None
    """In Unix seconds."""
    vision: bool = False
    fits: bool | None = None
    loaded: ModelInfo | None = None
    """Its newest copy in the worker's memory, by whatever name that was loaded."""


class OpenRequest(CamelStruct):
    id: str
    """The request's `uuid`, which is unique only within its client."""
    client: str
    """A label, and not the `clientId`, with which anyone could act as that client."""
    kind: str
    model_id: str | None
    age_seconds: float
    tokens: int
    """Generated so far, over all of its choices."""

    @property
    def full_id(self) -> str:
        return f"{self.id}@{self.client}"
