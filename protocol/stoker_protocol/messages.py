"""The envelopes: every request and response kind, tagged by `kind`."""

from typing import Annotated, Any

from msgspec import Meta

from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.options import AppConfig, ChatOptions, LogLevel, Name
from stoker_protocol.requests import ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import (
    CamelStruct,
    ErrorInfo,
    GenerateProgress,
    HeartbeatInfo,
    Progress,
)

SEED_LIMIT = 2**53
"""Seeds stay below this, so that a client whose numbers are doubles can send one back."""
CRASHES_TO_RUN_ALONE = 2
CRASHES_TO_FAIL = 3

Id = Annotated[str, Meta(min_length=1, max_length=256)]
Count = Annotated[int, Meta(ge=0)]


class ResumedChoice(CamelStruct):
    tokens: list[int]
    finished: bool = False


class Resume(CamelStruct, omit_defaults=True):
    """All that a new worker needs to carry on. Before Init is answered, that is `crashes`."""

    seed: Annotated[int, Meta(ge=0, lt=SEED_LIMIT)] | None = None
    created: Annotated[int, Meta(ge=0, lt=2**37)] | None = None
    digest: str | None = None
    context_size: Count | None = None
    after: Count = 0
    choices: list[ResumedChoice] = []
    crashes: Count = 0


class ReloadParams(CamelStruct, omit_defaults=True):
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
    model_id: Name | None = None


class GenerationParams(ModelParams):
    chat_opts: ChatOptions | None = None
    resume: Resume | None = None


class ChatParams(GenerationParams, kw_only=True):
    request: ChatCompletionRequest


class CompletionParams(GenerationParams, kw_only=True):
    request: CompletionRequest


class WorkParams(ModelParams):
    chat_opts: ChatOptions | None = None
    crashes: Count = 0


class EmbeddingParams(WorkParams, kw_only=True):
    request: EmbeddingRequest


class TokenizeParams(WorkParams):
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
    tokens: list[int]


class GenerateParams(WorkParams, kw_only=True):
    input: str | list[Any] | dict[str, Any]
    stream_interval: Count = 1
    gen_config: dict[str, Any] | None = None


class ForwardParams(WorkParams, kw_only=True):
    input_ids: Annotated[list[int], Meta(min_length=1)]
    is_prefill: bool = False
    position: Count | None = None


class ResetParams(CamelStruct):
    keep_stats: bool = False


class CustomParams(CamelStruct):
    request_name: Name
    request_message: Any = None


class StoreParams(CamelStruct, omit_defaults=True):
    model_id: Name


class CancelParams(CamelStruct):
    request_id: Name


class KeepAliveParams(CamelStruct):
    last_worker_id: str | None = None
    """The worker that the client has lost, if it wants to know whether that one crashed."""


class StreamParams(CamelStruct):
    stream_id: Id


class OptionalStreamParams(CamelStruct):
    stream_id: Id | None = None


class PullParams(StreamParams, omit_defaults=True):
    after: Count
    gather_seconds: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Request(CamelStruct, tag_field="kind", kw_only=True, omit_defaults=True):
    uuid: Id
    client_id: Id | None = None


class Reload(Request, tag="reload"):
    content: ReloadParams


class Unload(Request, tag="unload"):
    content: ModelParams | None = None


class ChatStreamInit(Request, tag="chatCompletionStreamInit"):
    content: ChatParams


class CompletionStreamInit(Request, tag="completionStreamInit"):
    content: CompletionParams


class ChatNonStreaming(Request, tag="chatCompletionNonStreaming"):
    content: ChatParams


class CompletionNonStreaming(Request, tag="completionNonStreaming"):
    content: CompletionParams


class NextChunk(Request, tag="nextChunk"):
    content: PullParams


class ChatStreamNextChunk(Request, tag="chatCompletionStreamNextChunk"):
    content: OptionalStreamParams | None = None


class CompletionStreamNextChunk(Request, tag="completionStreamNextChunk"):
    content: OptionalStreamParams | None = None


class InterruptGenerate(Request, tag="interruptGenerate"):
    content: OptionalStreamParams | None = None


class CloseStream(Request, tag="closeStream"):
    content: StreamParams


class CloseClient(Request, tag="closeClient"):
    pass


class KeepAlive(Request, tag="keepAlive"):
    content: KeepAliveParams | None = None


class SetLogLevel(Request, tag="setLogLevel"):
    content: LogLevel


class SetAppConfig(Request, tag="setAppConfig"):
    content: AppConfig


class GetStatus(Request, tag="status"):
    pass


class Embed(Request, tag="embedding"):
    content: EmbeddingParams


class Tokenize(Request, tag="tokenize"):
    content: TokenizeParams


class Detokenize(Request, tag="detokenize"):
    content: DetokenizeParams


class Generate(Request, tag="generate"):
    content: GenerateParams


class GetMessage(Request, tag="getMessage"):
    content: ModelParams | None = None


class RuntimeStatsText(Request, tag="runtimeStatsText"):
    content: ModelParams | None = None


class ResetChat(Request, tag="resetChat"):
    content: ResetParams | None = None


class ForwardTokensAndSample(Request, tag="forwardTokensAndSample"):
    content: ForwardParams


class CustomRequest(Request, tag="customRequest"):
    content: CustomParams


class GetGpuVendor(Request, tag="getGPUVendor"):
    pass


class GetMaxBufferSize(Request, tag="getMaxStorageBufferBindingSize"):
    pass


class ListModels(Request, tag="listModels"):
    pass


class DescribeModel(Request, tag="describeModel"):
    content: StoreParams


class PullModel(Request, tag="pullModel"):
    content: StoreParams


class DeleteModel(Request, tag="deleteModel"):
    content: StoreParams


class ListRequests(Request, tag="listRequests"):
    pass


class CancelRequest(Request, tag="cancelRequest"):
    content: CancelParams


class EvictModel(Request, tag="evictModel"):
    content: StoreParams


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
    | CloseClient
    | KeepAlive
    | SetLogLevel
    | SetAppConfig
    | GetStatus
    | Embed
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
)


class Response(CamelStruct, tag_field="kind"):
    uuid: str


class Return(Response, tag="return"):
    content: Any


class Throw(Response, tag="throw"):
    content: ErrorInfo


class InitProgressCallback(Response, tag="initProgressCallback"):
    content: Progress


class GenerateProgressCallback(Response, tag="generateProgressCallback"):
    content: GenerateProgress


class Heartbeat(Response, tag="heartbeat"):
    content: HeartbeatInfo


WorkerResponse = Return | Throw | InitProgressCallback | GenerateProgressCallback | Heartbeat
