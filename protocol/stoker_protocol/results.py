"""The contents of the worker's replies, other than OpenAI's response objects."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, field

from stoker_protocol.options import LoraAdapter, ModelType, SamplerOptions

PROTOCOL_VERSION = 1

Stage = Literal["download", "import", "load", "queue", "prefill"]
Capability = Literal[
    "completion",
    "chat",
    "tools",
    "reasoning",
    "vision",
    "fill_in_the_middle",
    "embeddings",
    "rerank",
]
AnswerStatus = Literal["running", "paused", "completed", "cancelled", "failed"]
C = TypeVar("C")


class CamelStruct(Struct, rename="camel"):
    """A struct with camelCase keys on the wire. It ignores unknown keys, for compatibility."""


class ErrorInfo(CamelStruct):
    """An error on the wire. `name` is the name of its class in `errors`."""

    name: str
    message: str
    details: dict[str, Any]


class Progress(CamelStruct, omit_defaults=True):
    """The progress of a download, an import, a load, a wait in the queue or a prefill."""

    progress: float
    """From 0 to 1 within the stage."""
    time_elapsed: float
    text: str
    stage: Stage
    model_id: str
    completed: int | None = None
    total: int | None = None
    suspended: bool = False
    """Whether the request waits in the queue because the worker is suspended. `text` says why."""


class Suspension(CamelStruct):
    """One program's claim on the worker's device. The worker computes nothing while it has any."""

    id: str
    reason: str
    since: int
    """In Unix seconds."""
    held: bool
    """Whether it ends when its client has gone. Otherwise it lasts until `resume`."""


def describe_suspensions(suspensions: list[Suspension]) -> str:
    reasons = ", ".join(dict.fromkeys(each.reason for each in suspensions if each.reason))
    return f"The worker is suspended for {reasons}" if reasons else "The worker is suspended"


class GenerateProgress(CamelStruct):
    """The text that `generate` has produced so far."""

    step: int
    current_message: str


class HeartbeatInfo(CamelStruct, omit_defaults=True):
    """A worker's identity and limits. Only `protocol` is guaranteed in every protocol version."""

    protocol: int
    worker_id: str = ""
    lease_seconds: float = 0.0
    max_frame_bytes: int = 0
    draining: bool = False
    last_worker_stopped: bool = False
    """Whether the worker named by `lastWorkerId` was stopped from outside, and did not crash."""
    suspensions: list[Suspension] = []


class DeviceUse(CamelStruct):
    """The part of a model that one device holds."""

    device: str
    """A GPU's name, or "CPU" for host memory."""
    layers: int
    weight_bytes: int
    context_bytes: int
    """The KV cache and any recurrent state."""
    compute_bytes: int

    @property
    def resident_bytes(self) -> int:
        """The bytes that count against the pool's budget."""
        return self.weight_bytes + self.context_bytes

    @property
    def total_bytes(self) -> int:
        return self.resident_bytes + self.compute_bytes


class LoadPlan(CamelStruct):
    """Where the parts of a model go, and the context that results."""

    context_size: int
    max_batch: int
    """The most tokens in one step."""
    slots: int
    """How many sequences and cached prefixes the context holds."""
    cpu_expert_layers: int
    """How many of the layers on GPUs keep their experts in host memory."""
    devices: list[DeviceUse]
    """The GPUs that are used, and then the CPU."""
    draft_bytes: int = 0
    """The weights of the draft model or the MTP head. `devices` includes them and their context."""
    mtp: bool = False
    """Whether the model's own multi-token prediction head is loaded."""


class ModelDetails(CamelStruct):
    """What a model's file says of it, however it is loaded."""

    architecture: str
    parameter_count: int
    quantization: str
    """llama.cpp's name for the mix of weight types, such as `Q4_K_M`."""
    size: int
    """The bytes of its weights."""
    trained_context_size: int
    embedding_size: int


class ModelInfo(CamelStruct):
    """A loaded model."""

    model_id: str
    digest: str
    context_size: int
    device: str
    gpu_layers: int
    warnings: list[str]
    model_type: ModelType
    memory_bytes: int
    """The memory that its weights and its context use."""
    stored_id: str | None = None
    """Its id in the store. This is None for a remote client."""
    aliases: list[str] = []
    """The canonical names equivalent to `model_id`. Only the reply to a `reload` has them."""
    sampling: SamplerOptions | None = None
    """The values for a request that sets none. A `reload`'s reply includes its own options."""
    plan: LoadPlan | None = None
    lora_adapters: list[LoraAdapter] = []
    """The adapters that it applies. A remote client is not told them."""
    draft_model: str | None = None
    """The model that drafts for it. A remote client is not told this."""
    capabilities: list[Capability] = []
    """What it can do. Only the reply to a `reload` has them, as they depend on its options."""
    details: ModelDetails | None = None


class StreamInfo(CamelStruct):
    """The reply to a stream's Init. The client sends it back to resume the stream."""

    seed: int
    created: int
    digest: str
    context_size: int
    prompt_tokens: int
    model_id: str
    sampling: SamplerOptions | None = None


class ChunkBatch(CamelStruct, Generic[C]):
    """The reply to a pull: every chunk that was ready."""

    chunks: list[C]
    done: bool


class DurableAnswer(CamelStruct, kw_only=True):
    """An answer in the journal. Where WebLLM has the same field, the wire uses its key."""

    name: str = field(name="sessionId")
    id: str
    """The `uuid` of the request that began it. A name can be used again after a deletion."""
    model_id: str
    chat: bool
    """Whether it answers a chat, and not a text completion."""
    choices: int
    status: AnswerStatus = "running"
    """It is `paused` if its worker has gone, and no other has continued it yet."""
    resumable: bool = True
    """Whether it is running, or attaching to it would make it run."""
    reason: str | None = None
    """Why it failed."""
    chunks: int = 0
    tokens: int = field(default=0, name="emittedTokens")
    created: float
    expires: float = 0.0
    """Like `created`, in Unix seconds."""
    metadata: str | None = None
    """What its client asked to keep with it. A list of answers leaves this out."""


class RecoveredAnswer(DurableAnswer, kw_only=True):
    """The reply to `resumeChatCompletion`."""

    recovered_text: str
    """The first choice's content so far."""
    response: Any
    """The whole response, once the answer has been completed or cancelled."""


class QueueStatus(CamelStruct):
    """The number of choices in each scheduler state."""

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
    """A worker's models, load and counters."""

    pid: int
    worker_id: str
    device: str
    gpu_backends: list[str]
    """The backends that llama.cpp was built with, whether or not they found a device."""
    models: list[ModelInfo]
    memory_budget: int
    catalogue: list[str]
    """The ids of the models that the operator configured."""
    ready: bool
    """Whether those models are all loaded, and the worker is neither stalled nor draining."""
    clients: int
    streams: int
    """The number of generations that have not ended."""
    queue: QueueStatus
    counters: Counters
    suspensions: list[Suspension] = []
    """While there are any, the worker holds no device memory and is not `ready`."""
    standby_pid: int | None = None
    """The process that is ready to take over from this worker, if there is one."""


class StoredModel(CamelStruct):
    """A model that is in the store, or that could be downloaded into it."""

    id: str
    """A name by which the model can be loaded, described and deleted."""
    size: int
    """The bytes to load, including the projector.

    This is an estimate for a checkpoint that is not yet imported. In a listing, an unfinished
    download reports its current size on disk.
    """
    stored: bool
    download_size: int
    """Bytes still to fetch."""
    path: str | None = None
    modified: int | None = None
    """In Unix seconds."""
    vision: bool = False
    fits: bool | None = None
    """Whether the worker can load it. A list of models only estimates the memory for this."""
    loaded: ModelInfo | None = None
    """The most recently loaded copy in the worker's memory, under any of the model's names."""
    plan: LoadPlan | None = None
    """How the model is or would be loaded. A list of models leaves this out."""
    load_error: str | None = None
    """Why the model has no plan: what a download, an import or a load would refuse."""
    model_type: ModelType | None = None
    capabilities: list[Capability] = []
    """What it can do. A list of models leaves this out, as it takes the tokenizer to find out."""
    details: ModelDetails | None = None
    quantizations: list[str] = []
    """Each `:QUANT` that its repository offers, or that its checkpoint can be imported as."""


class OpenRequest(CamelStruct):
    """One entry in the reply to `listRequests`."""

    id: str
    """The request's `uuid`, which is unique only within its client."""
    client: str
    """An opaque label. The `clientId` is withheld, as it would let anyone act as that client."""
    kind: str
    model_id: str | None
    age_seconds: float
    tokens: int
    """The number of tokens generated so far, over all choices."""

    @property
    def full_id(self) -> str:
        return f"{self.id}@{self.client}"
