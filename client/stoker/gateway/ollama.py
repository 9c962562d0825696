"""Ollama's API: chats, completions and embeddings. `ollama_models.py` has its other routes."""

import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from stoker.gateway import ollama_models, ollama_request
from stoker.gateway.access import Caller
from stoker.gateway.adapter import Adapter, Api, Command, StokerRequest, StokerResult
from stoker.gateway.encoding import arguments_object
from stoker.gateway.ollama_models import OllamaAdapter, error_body, json_line, timestamp
from stoker.gateway.ollama_request import Json, ModelRequest
from stoker.gateway.upstream import Upstream
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    Chunk,
    Completion,
    Delta,
    FinishReason,
    FunctionCall,
    TextLogprobs,
    ToolCall,
    Usage,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse
from stoker_protocol.errors import ModelNotFoundError
from stoker_protocol.options import CatalogueEntry, ChatOptions
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.settings import Limits

# Clients compare this with the release of Ollama that brought a feature, so it is not Stoker's own
# version. VS Code, for one, refuses a version below 0.6.4.
_VERSION = "0.14.2"


def build_api(upstream: Upstream) -> Api:
    async def root(_: Request) -> Response:
        return PlainTextResponse("Ollama is running")  # Some clients compare the text.

    async def version(_: Request) -> Response:
        return JSONResponse({"version": _VERSION})

    adapters: dict[str, Callable[[Upstream, str], Adapter]] = {
        "/api/chat": ChatAdapter,
        "/api/generate": GenerateAdapter,
        "/api/embed": EmbedAdapter,
        "/api/embeddings": LegacyEmbedAdapter,
        "/api/show": ollama_models.ShowAdapter,
        "/api/pull": ollama_models.PullAdapter,
    }
    return Api(
        prefix="/api/",
        adapters={path: partial(adapter, upstream) for path, adapter in adapters.items()},
        error_body=error_body,
        routes=[
            Route("/", root),
            Route("/api/version", version),
            Route("/api/tags", partial(ollama_models.list_models, upstream)),
            Route("/api/ps", partial(ollama_models.list_loaded, upstream)),
        ],
    )


class ModelAdapter(OllamaAdapter):
    """A request that runs a model. With no input, it only loads or unloads the model."""

    body_type: type[ModelRequest]

    def parse(self, data: bytes, limits: Limits) -> StokerRequest | Command:
        self._started_at = time.monotonic()
        self._body = self.read_body(data, limits, self.body_type)
        self._options = ollama_request.read_options(self, self._body)
        # Callers with API keys share the models, so none may take one from the others.
        self._unloads = self._body.unloads and self.client == Caller.name
        if self._body.unloads and not self._unloads:
            self.ignore("keep_alive")
        return self._translate() or Command(self._load_or_unload)

    async def prepare(self, request: StokerRequest, entry: CatalogueEntry) -> StokerRequest:
        self._entry = entry
        await self._provide_context()
        return request

    @abstractmethod
    def _translate(self) -> StokerRequest | None:
        """Return None if the request has no input."""

    @abstractmethod
    def _empty_response(self) -> Json:
        """Return the response to a request that has no input."""

    async def _provide_context(self) -> None:
        """Treat `num_ctx` as a floor, so that clients with different values share one load."""
        if self._options.num_ctx <= 0:
            return
        info = await self.upstream.model_info(self._entry) or await self.upstream.load(self._entry)
        trained = info.details and info.details.trained_context_size
        if (size := min(self._options.num_ctx, trained or 0)) > info.context_size:
            self.load_options = ChatOptions(context_window_size=size)

    async def _unload(self) -> None:
        if call := self.upstream.unload(self._entry):
            with suppress(ModelNotFoundError):  # It is not loaded.
                await call.wait_async()

    async def _load_or_unload(self) -> Json:
        self._entry = await self.upstream.find_model(self._body.model or None)
        self.model = self._entry.model_id
        if self._unloads:
            await self._unload()
        elif not self._body.unloads:
            await self._provide_context()
            await self.upstream.load(self._entry, self.load_options)
        return self._empty_response()

    def _finish(self) -> int:
        """Act on `keep_alive` now that the result is complete, and return the total duration."""
        if self._unloads:
            self.upstream.unload(self._entry)
        return _nanoseconds(time.monotonic() - self._started_at)

    @property
    def _name(self) -> str:
        """Clients match a response to the name that they sent, with or without its tag."""
        return self._body.model or self.model


class GenerationAdapter(ModelAdapter):
    """What chats and completions share. A stream has a line for each token, and a last one."""

    _open_call: ToolCall | None = None
    _call_count = 0

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, ChatCompletion | Completion)
        if isinstance(result, Completion):
            body = self._part(result.choices[0].text)
        else:
            message = result.choices[0].message
            body = self._part(message.content, message.reasoning_content, *message.tool_calls or ())
        choice = result.choices[0]
        return body | _logprobs(choice.logprobs) | self._done(choice.finish_reason, result.usage)

    def events(self, chunk: Chunk) -> bytes:
        if isinstance(chunk, ChatCompletionChunk):
            delta = chunk.choices[0].delta
            parts = (delta.content, delta.reasoning_content)
            calls = self._completed_calls(delta, is_last=chunk.usage is not None)
        else:
            parts, calls = (chunk.choices[0].text, None), []
        choice, lines = chunk.choices[0], b""
        if any(parts) or calls or choice.logprobs:
            lines = json_line(self._part(*parts, *calls) | _logprobs(choice.logprobs))
        if chunk.usage:
            lines += json_line(self._part() | self._done(choice.finish_reason, chunk.usage))
        return lines

    def keep_alive(self) -> bytes:
        """Clients parse every line as JSON, even a blank one, so this is a part with no text."""
        return json_line(self._part())

    @abstractmethod
    def _answer_fields(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        """Return the fields that hold the answer, in which chats and completions differ."""

    def _empty_response(self) -> Json:
        reason = "unload" if self._body.unloads else "load"
        return self._part() | {"done": True, "done_reason": reason}

    def _completed_calls(self, delta: Delta, *, is_last: bool) -> list[ToolCall]:
        """This API sends a call whole, so each is held until the next begins or the answer ends."""
        completed = []
        for call in delta.tool_calls or ():
            if call.id and call.function.name:
                completed.append(self._open_call)
                self._open_call = ToolCall(call.id, FunctionCall(call.function.name, ""))
            assert self._open_call
            self._open_call.function.arguments += call.function.arguments
        return [*filter(None, [*completed, self._open_call if is_last else None])]

    def _part(self, text: str | None = None, thinking: str | None = None, *calls: ToolCall) -> Json:
        """A call that `num_predict` has cut short is left out, as its arguments are no object."""
        whole_calls = []
        for call in calls:
            if arguments := arguments_object(call.function.arguments):
                function = {"index": self._call_count, "name": call.function.name}
                whole_calls.append({"id": call.id, "function": function | {"arguments": arguments}})
                self._call_count += 1
        answer = self._answer_fields(
            text or "", {"thinking": thinking} if thinking else {}, whole_calls
        )
        return {"model": self._name, "created_at": timestamp(), **answer, "done": False}

    def _done(self, reason: FinishReason | None, usage: Usage) -> Json:
        """`load_duration` is all the time outside the prefill and the decoding."""
        cached, speeds = usage.prompt_tokens_details.cached_tokens, usage.extra
        rate = speeds.prefill_tokens_per_s
        prefill = _nanoseconds((usage.prompt_tokens - cached) / rate if rate else 0)
        decoding = _nanoseconds(usage.completion_tokens * speeds.time_per_output_token_s)
        total = max(self._finish(), prefill + decoding + 1)
        return {
            "done": True,
            "done_reason": "stop" if reason in ("stop", "tool_calls") else "length",
            "total_duration": total,
            "load_duration": total - prefill - decoding,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": cached,
            "prompt_eval_duration": prefill,
            "eval_count": usage.completion_tokens,
            "eval_duration": decoding,
        }


class ChatAdapter(GenerationAdapter):
    """Translates `/api/chat`."""

    tool_image_path = "messages.images"
    body_type = ollama_request.ChatRequest
    _body: ollama_request.ChatRequest

    def _translate(self) -> StokerRequest | None:
        if not self._body.messages:
            return None
        return ollama_request.chat_request(self, self._body, self._options)

    def _answer_fields(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        message = {"role": "assistant", "content": text, **thinking}
        return {"message": message | ({"tool_calls": calls} if calls else {})}


class GenerateAdapter(GenerationAdapter):
    """Translates `/api/generate`."""

    body_type = ollama_request.GenerateRequest
    _body: ollama_request.GenerateRequest

    async def prepare(self, request: StokerRequest, entry: CatalogueEntry) -> StokerRequest:
        """A base model has no chat template, and gets the prompt as it is."""
        if isinstance(request, ChatCompletionRequest):
            info = await self.upstream.model_info(entry) or await self.upstream.load(entry)
            if "chat" not in info.capabilities:
                arguments = (self, self._body, self._options)
                request = ollama_request.generate_request(*arguments, has_template=False)
        return await super().prepare(request, entry)

    def _translate(self) -> StokerRequest | None:
        if not (self._body.prompt or self._body.suffix or self._body.images):
            return None
        return ollama_request.generate_request(self, self._body, self._options)

    def _answer_fields(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        return {"response": text, **thinking}


class EmbedAdapter(ModelAdapter):
    """Translates `/api/embed`."""

    body_type = ollama_request.EmbedRequest
    _body: ollama_request.EmbedRequest

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, CreateEmbeddingResponse)
        return self._empty_response() | {
            "embeddings": [each.embedding for each in result.data],
            "total_duration": self._finish(),
            "prompt_eval_count": result.usage.prompt_tokens,
        }

    def _translate(self) -> StokerRequest | None:
        return ollama_request.embedding_request(self, self._body) if self._body.input else None

    def _empty_response(self) -> Json:
        return {"model": self._name, "embeddings": []}


class LegacyEmbedAdapter(ModelAdapter):
    """Translates `/api/embeddings`."""

    body_type = ollama_request.LegacyEmbedRequest
    _body: ollama_request.LegacyEmbedRequest

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, CreateEmbeddingResponse)
        self._finish()
        return {"embedding": result.data[0].embedding}

    def _translate(self) -> StokerRequest | None:
        body = ollama_request.EmbedRequest(self._body.model, input=self._body.prompt)
        return ollama_request.embedding_request(self, body) if body.input else None

    def _empty_response(self) -> Json:
        return {"embedding": []}


def _logprobs(logprobs: ChatLogprobs | TextLogprobs | None) -> Json:
    """A chat's logprobs already have Ollama's shape. Both kinds hold JSON that is encoded."""
    if not isinstance(logprobs, TextLogprobs):
        return {"logprobs": logprobs.content} if logprobs else {}
    tops = msgspec.json.decode(msgspec.json.encode(logprobs.top_logprobs))
    return {
        "logprobs": [
            _logprob(token, value) | {"top_logprobs": [_logprob(*each) for each in top.items()]}
            for token, value, top in zip(
                logprobs.tokens, logprobs.token_logprobs, tops, strict=True
            )
        ]
    }


def _logprob(token: str, value: float | None) -> Json:
    return {"token": token, "logprob": value}


def _nanoseconds(seconds: float) -> int:
    """Never 0, because clients divide by durations to show a speed."""
    return max(round(seconds * 1e9), 1)
