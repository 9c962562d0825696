"""What the worker's replies hold, other than OpenAI's objects."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from stoker_protocol.options import ModelType

PROTOCOL_VERSION = 1

Stage = Literal["download", "import", "load", "queue", "prefill"]
C = TypeVar("C")


class Camel(Struct, rename="camel"):
    """Its keys are camelCase on the wire. Unknown ones are skipped, so the protocol can grow."""


class Thrown(Camel):
    name: str
    message: str
    details: dict[str, Any]


class Progress(Camel, omit_defaults=True):
    progress: float
    """From 0 to 1 within the stage."""
    time_elapsed: float
    text: str
    stage: Stage
    model_id: str
    completed: int | None = None
    total: int | None = None


class GenerateProgress(Camel):
    step: int
    current_message: str


class Pulse(Camel, omit_defaults=True):
    """Only `protocol` is sure to be in every version's."""

    protocol: int
    worker_id: str = ""
    lease_seconds: float = 0.0
    max_frame_bytes: int = 0
    draining: bool = False
    last_worker_stopped: bool = False
    """Whether the worker that the client asked about was stopped from outside."""


class ModelInfo(Camel):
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


class Accepted(Camel):
    seed: int
    created: int
    digest: str
    context_size: int
    prompt_tokens: int
    model_id: str


class Pulled(Camel, Generic[C]):
    chunks: list[C]
    done: bool


class QueueStatus(Camel):
    """Choices, by what they are doing."""

    running: int
    waiting: int
    paused: int


class Counters(Camel):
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


class Status(Camel):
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
