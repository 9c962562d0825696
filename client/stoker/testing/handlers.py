"""What the scripted worker does for each kind of request. It runs on that worker's thread."""

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from stoker.core.call import new_id
from stoker.testing.answer import Answer, Tokenizer
from stoker.testing.models import EMBEDDING_SIZE, ScriptedModel, embed_text, rank_documents
from stoker.testing.script import AnswerStep, Report, Work
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.completions import Chunk
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingUsage
from stoker_protocol.errors import (
    AbortedError,
    ContextWindowSizeExceededError,
    InvalidRequestError,
    ModelLoadError,
    StreamNotFoundError,
)
from stoker_protocol.options import ModelType, with_defaults
from stoker_protocol.requests import Body, ChatCompletionRequest, without_ignored_fields
from stoker_protocol.rerank import RerankResponse
from stoker_protocol.results import (
    PROTOCOL_VERSION,
    ChunkBatch,
    Counters,
    HeartbeatInfo,
    ModelInfo,
    Progress,
    QueueStatus,
    Stage,
    Status,
    StreamInfo,
)
from stoker_protocol.settings import Limits

LIMITS = Limits()
_DEFAULT_MODEL = "scripted"
"""Serves a request that names no model, as the operator's model does in `stoker serve MODEL`."""

RequestKey = tuple[str, str]
"""A client, and the uuid of one of its requests."""


class Handlers:
    """The scripts, models and streams. A crash unloads the models, and keeps the rest."""

    def __init__(self) -> None:
        # The test's thread also uses these three, with single operations that are atomic.
        self.scripts: deque[Sequence[AnswerStep]] = deque()
        self.models: dict[str, ScriptedModel] = {}
        self.requests: dict[RequestKey, dict[str, Any]] = {}
        self._answers: dict[RequestKey, Answer] = {}
        self._catalogues: dict[str, dict[str, str]] = {}
        self._clients: set[str] = set()
        self._tokenizer = Tokenizer()
        self._worker_id = new_id()

    def restart(self) -> None:
        self._worker_id = new_id()
        self._clients.clear()
        for model in [*self.models.values()]:
            model.loaded = False
        for answer in self._answers.values():
            answer.is_open = False

    def handle(self, client: str, request: m.WorkerRequest) -> Work[object]:
        self._clients.add(client)
        match request:
            case m.KeepAlive():
                limits = (LIMITS.lease_seconds, LIMITS.max_frame_bytes)
                return HeartbeatInfo(PROTOCOL_VERSION, self._worker_id, *limits)
            case m.ChatStreamInit() | m.CompletionStreamInit():
                return (yield from self._open_stream((client, request.uuid), request.content))
            case m.NextChunk():
                return (yield from self._pull(client, request.content))
            case m.InterruptGenerate():
                stream_id = request.content.stream_id if request.content else None
                for answer in self._answers_of(client, stream_id):
                    answer.interrupt()
            case m.CloseStream():
                self._close_streams(client, request.content.stream_id)
            case m.CloseClient():
                self._close_streams(client, None)
                self._clients.remove(client)
            case m.Reload():
                return (yield from self._reload(client, request.content))
            case m.Unload():
                name = request.content.model_id if request.content else None
                for model in [self._find(client, name)] if name else [*self.models.values()]:
                    model.loaded = False
            case m.Embed():
                return (yield from self._embed(client, request.content))
            case m.Rerank():
                return (yield from self._rerank(client, request.content))
            case m.Tokenize():
                return self._tokenize(request.content)
            case m.Detokenize():
                return self._tokenizer.decode(request.content.tokens)
            case m.ListModels():
                stored = [each for each in [*self.models.values()] if each.stored]
                return [each.describe(in_list=True) for each in stored]
            case m.DescribeModel():
                return self._find(client, request.content.model_id).describe()
            case m.PullModel():
                return (yield from self._download(client, request.content.model_id)).describe()
            case m.DeleteModel():
                model = self._find(client, request.content.model_id)
                model.stored = model.loaded = False
            case m.SetAppConfig():
                entries = request.content.model_list
                self._catalogues[client] = {each.model_id: each.source for each in entries}
            case m.GetStatus():
                return self._status()
            case m.SetLogLevel() | m.ResetChat():
                pass  # There is no log, and the Python client keeps its own built-in chat.
            case _:
                raise _not_scripted(f"`{request.__struct_config__.tag}` requests")
        return None

    def _find(self, client: str, name: str | None) -> ScriptedModel:
        if name is None or name == _DEFAULT_MODEL:
            return ScriptedModel(name=_DEFAULT_MODEL, loaded=True)
        name = self._catalogues.get(client, {}).get(name, name)
        return self.models.setdefault(name, ScriptedModel(name=name))

    def _download(self, client: str, name: str | None) -> Work[ScriptedModel]:
        model = self._find(client, name)
        if model.load_error:
            raise ModelLoadError(model.load_error)
        if not model.stored:
            yield from model.download.run(_reporter("download", name or model.name, model.size))
            model.stored = True
        return model

    def _load(self, client: str, name: str | None, *types: ModelType) -> Work[ScriptedModel]:
        """Load a model. `types` are those that can serve the request, if it needs any."""
        model = yield from self._download(client, name)
        if not model.loaded:
            yield from model.load.run(_reporter("load", name or model.name))
            model.loaded = True
        if types and model.declared_type not in (None, *types):
            message = f"This request needs a model of type {types[0]}, and {name} is of type"
            raise InvalidRequestError(f"{message} {model.declared_type}", param="model")
        return model

    def _reload(self, client: str, params: m.ReloadParams) -> Work[ModelInfo | list[ModelInfo]]:
        loaded = []
        for name, options in params.models:
            loaded.append((yield from self._load(client, name)).info(name, options))
        return loaded if isinstance(params.model_id, list) else loaded[0]

    def _open_stream(
        self, key: RequestKey, params: m.ChatParams | m.CompletionParams
    ) -> Work[StreamInfo]:
        """A repeated Init attaches to its answer. If it has changed, it gets the same script."""
        name = params.model_id or params.request.model or _DEFAULT_MODEL
        self.requests[key] = msgspec.to_builtins(params.request) | {"model": name}
        body = with_defaults(params.request, params.chat_opts)
        _refuse_unscripted_fields(body)
        prompt_tokens = len(self._tokenizer.encode_prompt(body))
        info = StreamInfo(0, int(time.time()), "", 0, prompt_tokens, name)
        try:
            model = yield from self._load(key[0], name, "LLM", "VLM")
        except AbortedError:  # An interrupted Init still returns, and its stream is empty.
            info.context_size = prompt_tokens
            answer = self._answers.setdefault(key, Answer(key[1], body, info, (), self._tokenizer))
            answer.interrupt()
        else:
            loaded = model.info(name, params.chat_opts)
            info.digest, info.context_size = loaded.digest, loaded.context_size
            if key not in self._answers or self._answers[key].body != body:
                self._begin_answer(key, body, info)
        self._answers[key].is_open = True
        return self._answers[key].info

    def _begin_answer(self, key: RequestKey, body: Body, info: StreamInfo) -> None:
        if info.prompt_tokens >= info.context_size:
            raise ContextWindowSizeExceededError(
                f"The prompt is {info.prompt_tokens} tokens, and the context window of"
                f" {info.context_size} must hold it and the answer",
                param="messages" if isinstance(body, ChatCompletionRequest) else "prompt",
                prompt_tokens=info.prompt_tokens,
                limit=info.context_size,
            )
        if key not in self._answers and not self.scripts:
            raise InvalidRequestError(
                f"The scripted worker has no answer for completion number {len(self.requests)}."
                " Call its `answer(...)` once for each completion, including each round of tools."
            )
        steps = self._answers[key].steps if key in self._answers else self.scripts.popleft()
        answer = Answer(key[1], body, info, steps, self._tokenizer)
        answer.check_start()
        self._answers[key] = answer

    def _pull(self, client: str, params: m.PullParams) -> Work[ChunkBatch[Chunk]]:
        answer = self._answers.get((client, params.stream_id))
        if not (answer and answer.is_open):
            raise StreamNotFoundError(f"This client has no stream {params.stream_id}")
        report = _reporter("prefill", answer.info.model_id, answer.info.prompt_tokens)
        return answer.pull(params.after, report)

    def _close_streams(self, client: str, stream_id: str | None) -> None:
        for answer in self._answers_of(client, stream_id):
            answer.is_open = False

    def _answers_of(self, client: str, stream_id: str | None) -> list[Answer]:
        """Return one of the client's answers, or all of them."""
        return [
            answer
            for (owner, uuid), answer in self._answers.items()
            if owner == client and stream_id in (None, uuid)
        ]

    def _embed(self, client: str, params: m.EmbeddingParams) -> Work[CreateEmbeddingResponse]:
        request, name = params.request, params.model_id or params.request.model
        model = yield from self._load(client, name, "embedding")
        if (size := request.dimensions or EMBEDDING_SIZE) > EMBEDDING_SIZE:
            message = f"`dimensions` is {size}, and the model has {EMBEDDING_SIZE}"
            raise InvalidRequestError(message, param="dimensions", limit=EMBEDDING_SIZE)
        decode, as_base64 = self._tokenizer.decode, request.encoding_format == "base64"
        texts = [each if isinstance(each, str) else decode(each) for each in request.inputs]
        data = [embed_text(*each, size, as_base64=as_base64) for each in enumerate(texts)]
        return CreateEmbeddingResponse(name or model.name, data, self._usage_of(texts))

    def _rerank(self, client: str, params: m.RerankParams) -> Work[RerankResponse]:
        request, name = params.request, params.model_id or params.request.model
        model = yield from self._load(client, name, "reranker")
        usage = self._usage_of([f"{request.query} {each}" for each in request.documents])
        return RerankResponse(name or model.name, rank_documents(request), usage)

    def _usage_of(self, texts: list[str]) -> EmbeddingUsage:
        tokens = sum(len(self._tokenizer.encode(each)) for each in texts)
        return EmbeddingUsage(tokens, tokens)

    def _tokenize(self, params: m.TokenizeParams) -> list[int]:
        if params.text is not None:
            return self._tokenizer.encode(params.text)
        chat = without_ignored_fields({"messages": params.messages})
        return self._tokenizer.encode_prompt(
            params.request or validate(chat, ChatCompletionRequest)
        )

    def _status(self) -> Status:
        streams = sum(each.is_open and not each.ended for each in self._answers.values())
        return Status(
            pid=os.getpid(),
            worker_id=self._worker_id,
            device="CPU",
            gpu_backends=[],
            models=[each.info(each.name) for each in [*self.models.values()] if each.loaded],
            memory_budget=2**40,
            catalogue=[],
            ready=True,
            clients=len(self._clients),
            streams=streams,
            queue=QueueStatus(running=streams, waiting=0, paused=0),
            counters=Counters(requests=len(self.requests)),
        )


def _refuse_unscripted_fields(body: Body) -> None:
    if body.choice_count > 1:
        raise _not_scripted("several choices or prompts")
    if body.alternatives is not None:
        raise _not_scripted("`logprobs`")
    for name in ("echo", "durable"):
        if getattr(body, name, None):
            raise _not_scripted(f"`{name}`")


def _not_scripted(what: str) -> InvalidRequestError:
    return InvalidRequestError(f"The scripted worker does not support {what}. Use a real worker.")


def _reporter(stage: Stage, model: str, total: int | None = None) -> Report:
    start = time.monotonic()

    def report(progress: float) -> Progress:
        text, completed = f"{model}: {stage} {progress:.0%}", total and round(progress * total)
        elapsed = time.monotonic() - start
        return Progress(float(progress), elapsed, text, stage, model, completed, total)

    return report
