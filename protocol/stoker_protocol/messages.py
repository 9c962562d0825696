"""Every request and response on the wire, tagged by `kind`. See docs/protocol.md."""

from typing import Annotated, Any

from msgspec import Meta

from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.options import (
    AnswerName,
    AppConfig,
    ChatOptions,
    LogLevel,
    Name,
    SamplerOptions,
)
from stoker_protocol.requests import ChatCompletionRequest, CompletionRequest
from stoker_protocol.rerank import RerankRequest
from stoker_protocol.results import (
    CamelStruct,
    ErrorInfo,
    GenerateProgress,
    HeartbeatInfo,
    Progress,
)

SEED_LIMIT = 2**53
"""Seeds stay below this, so that a client that stores numbers as doubles keeps them exact."""
CRASHES_TO_RUN_ALONE = 2
"""A request that was running during this many worker crashes is next run alone."""
CRASHES_TO_FAIL = 3
"""A request that was running during this many worker crashes fails."""
MAX_REASON_LENGTH = 200

Id = Annotated[str, Meta(min_length=1, max_length=256)]
Count = Annotated[int, Meta(ge=0)]
Namespace = Annotated[str, Meta(max_length=256)]
"""Divides one identity's durable answers, as the gateway does for its API keys."""


class ResumedChoice(CamelStruct):
    """The tokens that the client has received for one choice."""

    tokens: list[int]
    finished: bool = False


class Resume(CamelStruct, omit_defaults=True):
    """What a new worker needs to resume a stream. Until Init is answered, it has only `crashes`."""

    seed: Annotated[int, Meta(ge=0, lt=SEED_LIMIT)] | None = None
    created: Annotated[int, Meta(ge=0, lt=2**37)] | None = None
    digest: str | None = None
    context_size: Count | None = None
    after: Count = 0
    choices: list[ResumedChoice] = []
    crashes: Count = 0
    sampling: SamplerOptions | None = None


class ReloadParams(CamelStruct, omit_defaults=True):
    """The models to load, and their options."""

    model_id: Name | Annotated[list[Name], Meta(min_length=1, max_length=64)]
    chat_opts: ChatOptions | list[ChatOptions | None] | None = None
    crashes: Count = 0

    def __post_init__(self) -> None:
        if isinstance(self.chat_opts, list) and len(self.chat_opts) != len(self.names):
            raise ValueError("A list of `chatOpts` needs one for each model")

    @property
    def names(self) -> list[str]:
        return [self.model_id] if isinstance(self.model_id, str) else self.model_id

    @property
    def models(self) -> list[tuple[str, ChatOptions]]:
        given = self.chat_opts
        options = given if isinstance(given, list) else [given] * len(self.names)
        return [(n, each or ChatOptions()) for n, each in zip(self.names, options, strict=True)]


class ModelParams(CamelStruct, omit_defaults=True):
    """Parameters that may name a model."""

    model_id: Name | None = None


class GenerationParams(ModelParams):
    """The parameters that chat and text completions share."""

    chat_opts: ChatOptions | None = None
    resume: Resume | None = None
    # The rest apply to a durable request.
    namespace: Namespace = ""
    metadata: str | None = None
    detach: bool = False
    """Whether to reply with the `DurableAnswer` once it is journaled, and read none of it."""


class ChatParams(GenerationParams, kw_only=True):
    """The parameters of a chat completion."""

    request: ChatCompletionRequest


class CompletionParams(GenerationParams, kw_only=True):
    """The parameters of a text completion."""

    request: CompletionRequest


class WorkParams(ModelParams):
    """The parameters shared by the other requests that run a model."""

    chat_opts: ChatOptions | None = None
    crashes: Count = 0


class EmbeddingParams(WorkParams, kw_only=True):
    """The parameters of `embedding`."""

    request: EmbeddingRequest


class RerankParams(WorkParams, kw_only=True):
    """The parameters of `rerank`."""

    request: RerankRequest


class TokenizeParams(WorkParams):
    """The text, messages or chat request to tokenise."""

    text: str | None = None
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    request: ChatCompletionRequest | None = None

    def __post_init__(self) -> None:
        if [self.text, self.messages, self.request].count(None) != 2:
            raise ValueError("Give one of `text`, `messages` and `request`")
        if self.tools and self.messages is None:
            raise ValueError("`tools` go with `messages`")


class DetokenizeParams(WorkParams, kw_only=True):
    """The tokens to convert to text."""

    tokens: list[int]


class GenerateParams(WorkParams, kw_only=True):
    """The parameters of `generate`."""

    input: str | list[Any] | dict[str, Any]
    stream_interval: Count = 1
    gen_config: dict[str, Any] | None = None


class ForwardParams(WorkParams, kw_only=True):
    """The tokens to append to the raw sequence, and that sequence's expected length."""

    input_ids: Annotated[list[int], Meta(min_length=1)]
    is_prefill: bool = False
    position: Count | None = None


class ResetParams(CamelStruct):
    """The parameters of `resetChat`."""

    keep_stats: bool = False


class CustomParams(CamelStruct):
    """The name of a plugin's handler, and the message for it."""

    request_name: Name
    request_message: Any = None


class StoreParams(CamelStruct, omit_defaults=True):
    """Parameters that must name a model."""

    model_id: Name


class CancelParams(CamelStruct):
    """The request that `cancelRequest` stops."""

    request_id: Name


class SuspendParams(CamelStruct, omit_defaults=True):
    """The id that the client gives a suspension, and the reason that other clients are told."""

    suspension_id: Id
    reason: Annotated[str, Meta(max_length=MAX_REASON_LENGTH)] = ""
    held: bool = False
    """Whether the suspension ends once no `holdSuspension` is open for it."""

    def __post_init__(self) -> None:
        if not self.reason.isprintable():
            raise ValueError("`reason` must be one line of printable text")


class ResumeParams(CamelStruct):
    """Parameters that may name a suspension."""

    suspension_id: Id | None = None


class KeepAliveParams(CamelStruct):
    """The parameters of `keepAlive`."""

    last_worker_id: str | None = None
    """The worker that the client lost. The reply says whether it was stopped from outside."""


class StreamParams(CamelStruct):
    """Parameters that must name a stream."""

    stream_id: Id


class OptionalStreamParams(CamelStruct):
    """Parameters that may name a stream."""

    stream_id: Id | None = None


class PullParams(StreamParams, omit_defaults=True):
    """The stream to read, the number of chunks already received, and how long to wait for more."""

    after: Count
    gather_seconds: Annotated[float, Meta(ge=0, le=1)] = 0.0


class NamespaceParams(CamelStruct, omit_defaults=True, kw_only=True):
    """The parameters of `listResumableSessions`."""

    namespace: Namespace = ""


class AnswerParams(NamespaceParams):
    """Parameters that name a durable answer."""

    session_id: AnswerName
    id: Id | None = None
    """With this, a later answer of the same name counts as not found."""


class RecoverOptions(CamelStruct):
    """The options of `resumeChatCompletion`."""

    continue_generation: bool = False


class RecoverParams(AnswerParams):
    """The parameters of `resumeChatCompletion`."""

    options: RecoverOptions | None = None


class AttachParams(AnswerParams):
    """The durable answer to stream, and how many of its chunks to skip."""

    after: Annotated[int, Meta(ge=0, lt=2**53)] = 0
    stream_id: Id | None = None


class Request(CamelStruct, tag_field="kind", kw_only=True, omit_defaults=True):
    """The envelope of every message from a client to the worker."""

    uuid: Id
    client_id: Id | None = None


class Reload(Request, tag="reload"):
    """Loads models, and makes them the client's defaults."""

    content: ReloadParams


class Unload(Request, tag="unload"):
    """Releases one of the client's models, or all of them."""

    content: ModelParams | None = None


class ChatStreamInit(Request, tag="chatCompletionStreamInit"):
    """Opens or resumes a chat completion stream. Its `uuid` becomes the stream's id."""

    content: ChatParams


class CompletionStreamInit(Request, tag="completionStreamInit"):
    """Opens or resumes a text completion stream. Its `uuid` becomes the stream's id."""

    content: CompletionParams


class ChatNonStreaming(Request, tag="chatCompletionNonStreaming"):
    """Runs a chat completion, and returns the whole response."""

    content: ChatParams


class CompletionNonStreaming(Request, tag="completionNonStreaming"):
    """Runs a text completion, and returns the whole response."""

    content: CompletionParams


class NextChunk(Request, tag="nextChunk"):
    """Pulls all of a stream's chunks that are ready, waiting for at least one."""

    content: PullParams


class ChatStreamNextChunk(Request, tag="chatCompletionStreamNextChunk"):
    """Pulls a single chunk of a chat completion stream."""

    content: OptionalStreamParams | None = None


class CompletionStreamNextChunk(Request, tag="completionStreamNextChunk"):
    """Pulls a single chunk of a text completion stream."""

    content: OptionalStreamParams | None = None


class InterruptGenerate(Request, tag="interruptGenerate"):
    """Stops one of the client's requests, or all of them. A generation keeps its text."""

    content: OptionalStreamParams | None = None


class CloseStream(Request, tag="closeStream"):
    """Frees a stream, and cancels it if it has not ended."""

    content: StreamParams


class CompletionStreamReturn(Request, tag="completionStreamReturn"):
    """WebLLM's name for `closeStream`."""

    content: StreamParams


class ListAnswers(Request, tag="listResumableSessions"):
    """Lists the durable answers of the client's identity."""

    content: NamespaceParams | None = None


class GetAnswer(Request, tag="getResumableSession"):
    """Describes one durable answer."""

    content: AnswerParams


class RecoverAnswer(Request, tag="resumeChatCompletion"):
    """Returns a durable answer's text, as it is now or once it has ended."""

    content: RecoverParams


class AttachInit(Request, tag="resumeChatCompletionStreamInit"):
    """Opens a stream of a durable answer's chunks, and continues the answer if it is paused."""

    content: AttachParams


class CancelAnswer(Request, tag="cancelResumableSession"):
    """Ends a durable answer, and keeps its text."""

    content: AnswerParams


class DeleteAnswer(Request, tag="deleteResumableSession"):
    """Stops a durable answer, and removes it from the journal."""

    content: AnswerParams


class CloseClient(Request, tag="closeClient"):
    """Ends the client's lease at once."""


class KeepAlive(Request, tag="keepAlive"):
    """Renews the client's lease. The reply is a `Heartbeat`."""

    content: KeepAliveParams | None = None


class SetLogLevel(Request, tag="setLogLevel"):
    """Sets the log level that this client wants from the worker."""

    content: LogLevel


class SetAppConfig(Request, tag="setAppConfig"):
    """Replaces the client's catalogue."""

    content: AppConfig


class GetStatus(Request, tag="status"):
    """Returns the worker's `Status`."""


class Embed(Request, tag="embedding"):
    """Computes embeddings."""

    content: EmbeddingParams


class Rerank(Request, tag="rerank"):
    """Scores documents by their relevance to a query."""

    content: RerankParams


class Tokenize(Request, tag="tokenize"):
    """Returns the token ids of a text or a chat."""

    content: TokenizeParams


class Detokenize(Request, tag="detokenize"):
    """Returns the text of token ids."""

    content: DetokenizeParams


class Generate(Request, tag="generate"):
    """Continues the client's built-in chat, and returns the answer's text."""

    content: GenerateParams


class GetMessage(Request, tag="getMessage"):
    """Returns the text of the client's current or last answer."""

    content: ModelParams | None = None


class RuntimeStatsText(Request, tag="runtimeStatsText"):
    """Returns the client's prefill and decoding speeds, as text."""

    content: ModelParams | None = None


class ResetChat(Request, tag="resetChat"):
    """Clears the client's built-in chat and raw token sequence."""

    content: ResetParams | None = None


class ForwardTokensAndSample(Request, tag="forwardTokensAndSample"):
    """Appends tokens to the client's raw sequence, and samples the next token."""

    content: ForwardParams


class CustomRequest(Request, tag="customRequest"):
    """Calls a plugin's handler."""

    content: CustomParams


class GetGpuVendor(Request, tag="getGPUVendor"):
    """Returns the GPU's vendor, or an empty string on a CPU."""


class GetMaxBufferSize(Request, tag="getMaxStorageBufferBindingSize"):
    """Returns the size of the largest buffer that the device could allocate."""


class ListModels(Request, tag="listModels"):
    """Lists the models in the store."""


class DescribeModel(Request, tag="describeModel"):
    """Describes a model without downloading its weights."""

    content: StoreParams


class PullModel(Request, tag="pullModel"):
    """Downloads a model into the store without loading it."""

    content: StoreParams


class DeleteModel(Request, tag="deleteModel"):
    """Deletes a model from the store."""

    content: StoreParams


class ListRequests(Request, tag="listRequests"):
    """Lists every client's open requests. This is an admin request."""


class CancelRequest(Request, tag="cancelRequest"):
    """Stops any client's request. This is an admin request."""

    content: CancelParams


class EvictModel(Request, tag="evictModel"):
    """Frees a model once no request is using it. This is an admin request."""

    content: StoreParams


class SuspendWorker(Request, tag="suspend"):
    """Frees the device, and returns once it is free. This is an admin request."""

    content: SuspendParams


class HoldSuspension(Request, tag="holdSuspension"):
    """Keeps a suspension in effect, and returns when it has ended. This is an admin request."""

    content: SuspendParams


class ResumeWorker(Request, tag="resume"):
    """Ends one suspension, or all of them. This is an admin request."""

    content: ResumeParams | None = None


WorkerRequest = (
    Reload
    | Unload
    | ChatStreamInit
    | CompletionStreamInit
    | ChatNonStreaming
    | CompletionNonStreaming
    | NextChunk
    | ChatStreamNextChunk
    | CompletionStreamNextChunk
    | InterruptGenerate
    | CloseStream
    | CompletionStreamReturn
    | ListAnswers
    | GetAnswer
    | RecoverAnswer
    | AttachInit
    | CancelAnswer
    | DeleteAnswer
    | CloseClient
    | KeepAlive
    | SetLogLevel
    | SetAppConfig
    | GetStatus
    | Embed
    | Rerank
    | Tokenize
    | Detokenize
    | Generate
    | GetMessage
    | RuntimeStatsText
    | ResetChat
    | ForwardTokensAndSample
    | CustomRequest
    | GetGpuVendor
    | GetMaxBufferSize
    | ListModels
    | DescribeModel
    | PullModel
    | DeleteModel
    | ListRequests
    | CancelRequest
    | EvictModel
    | SuspendWorker
    | HoldSuspension
    | ResumeWorker
)


class Response(CamelStruct, tag_field="kind"):
    """The envelope of every message from the worker. `uuid` is that of its request."""

    uuid: str


class Return(Response, tag="return"):
    """The final reply to a request that succeeded."""

    content: Any


class Throw(Response, tag="throw"):
    """The final reply to a request that failed."""

    content: ErrorInfo


class InitProgressCallback(Response, tag="initProgressCallback"):
    """Reports the progress of a download, a load, a wait in the queue or a prefill."""

    content: Progress


class GenerateProgressCallback(Response, tag="generateProgressCallback"):
    """Reports the text so far of a `generate` request."""

    content: GenerateProgress


class Heartbeat(Response, tag="heartbeat"):
    """The reply to `keepAlive`."""

    content: HeartbeatInfo


WorkerResponse = Return | Throw | InitProgressCallback | GenerateProgressCallback | Heartbeat
