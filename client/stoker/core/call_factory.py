"""Starts an app's calls, on the app's thread. Both faces wait on these."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from types import NoneType
from typing import Any, TypeVar

from stoker.config.paths import locate_model
from stoker.core.arguments import ModelName, callback, plain, plain_messages, request_body, seconds
from stoker.core.call import Call, ControlCall, OnProgress
from stoker.core.connection import Connection, ModelKind
from stoker.core.generation import GenerationCall, Token
from stoker.core.unary import AtMostOnceCall, ForwardCall, ModelCall, ReloadCall, UnaryCall
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.completions import ChatCompletion
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import AppConfig, ChatOptions, Name, with_defaults
from stoker_protocol.requests import Body, ChatCompletionRequest
from stoker_protocol.results import GenerateProgress, StoredModel

T = TypeVar("T")
C = TypeVar("C", bound=Call[Any])


class CallFactory:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._state = connection.state

    def generate(
        self,
        kind: type[Body],
        arguments: Mapping[str, Any],
        make: Callable[..., GenerationCall] = GenerationCall,
    ) -> GenerationCall:
        fields = dict(arguments)
        hooks = {
            name: callback(name, fields.pop(name, None)) for name in ("on_token", "on_progress")
        }
        timeout = seconds(fields.pop("timeout", None))
        body = request_body(fields, kind)
        body.model = self._locate(body.model)
        generation = make(self.connection, body, state=self._state, timeout=timeout, **hooks)
        return self._submit(generation, None if body.model else "chat")

    def generate_text(
        self,
        given: object,
        on_message: Callable[[GenerateProgress], object] | None,
        interval: int,
        keywords: Mapping[str, Any],
    ) -> Call[str]:
        validate({"input": "", "streamInterval": interval}, m.GenerateParams)
        conversation, steps, text = self._state.conversation, count(1), ""
        request = conversation.build_request(plain_messages(given), keywords)
        on_token = callback("on_token", request.get("on_token"))
        on_message = callback("on_message", on_message)

        def follow(token: Token) -> None:
            nonlocal text
            text += token.text if token.part == "content" else ""
            if on_token:
                on_token(token)
            if on_message and interval and (step := next(steps)) % interval == 0:
                on_message(GenerateProgress(step, text))

        def finish(answer: ChatCompletion) -> str:
            conversation.record_answer(request, answer)
            return answer.choices[0].message.content or ""

        generation = self.generate(
            ChatCompletionRequest, request | {"on_token": follow, "stream": None}
        )
        generation.finish = finish
        return generation

    def get_message(self, model: ModelName | None) -> str:
        return self._state.last_answers.message(self._locate(model))

    def runtime_stats_text(self, model: ModelName | None) -> str:
        return self._state.last_answers.stats(self._locate(model))

    def reset_chat(self, keep_stats: bool, timeout: float | None) -> Call[None]:
        self.connection.post(partial(self._state.reset, keep_stats=keep_stats))
        return self.ask(partial(m.ResetChat, m.ResetParams(bool(keep_stats))), NoneType, timeout)

    def forward(
        self,
        input_ids: Sequence[int],
        is_prefill: bool,
        model: ModelName | None,
        timeout: float | None,
    ) -> Call[int]:
        fields = {"inputIds": input_ids, "isPrefill": is_prefill, "modelId": self._locate(model)}
        params = validate(plain(fields), m.ForwardParams)
        asked = (m.ForwardTokensAndSample, params, int, seconds(timeout))
        call = ForwardCall(self.connection, self._state, *asked)
        return self._submit(call, None if params.model_id else "chat")

    def embed(self, arguments: Mapping[str, Any]) -> Call[CreateEmbeddingResponse]:
        fields = dict(arguments)
        timeout, on_progress = fields.pop("timeout", None), fields.pop("on_progress", None)
        body = request_body(fields, EmbeddingRequest)
        params = m.EmbeddingParams(self._locate(body.model), request=body)
        return self._with_model(m.Embed, params, CreateEmbeddingResponse, timeout, on_progress)

    def tokenize(
        self,
        text: str | None,
        model: ModelName | None,
        timeout: float | None,
        chat: Mapping[str, Any],
    ) -> Call[list[int]]:
        params = validate(plain({"text": text, "messages": [] if chat else None}), m.TokenizeParams)
        params.model_id, params.messages = self._locate(model), None
        params.request = request_body(chat, ChatCompletionRequest) if chat else None
        return self._with_model(m.Tokenize, params, list[int], timeout)

    def detokenize(
        self, tokens: Sequence[int], model: ModelName | None, timeout: float | None
    ) -> Call[str]:
        params = validate(
            plain({"tokens": tokens, "modelId": self._locate(model)}), m.DetokenizeParams
        )
        return self._with_model(m.Detokenize, params, str, timeout)

    def custom_request(self, name: str, message: object, timeout: float | None) -> Call[Any]:
        params = validate(plain({"requestName": name, "requestMessage": message}), m.CustomParams)
        return self._submit(
            AtMostOnceCall(self.connection, m.CustomRequest, params, object, seconds(timeout))
        )

    def reload(
        self,
        model: ModelName | Sequence[ModelName],
        options: Mapping[str, Any],
        on_progress: OnProgress | None,
        timeout: float | None,
    ) -> Call[Any]:
        shared = {name: value for name, value in options.items() if name != "chat_opts"}
        several = isinstance(model, list | tuple)
        names = [*map(self._name, model)] if isinstance(model, list | tuple) else self._name(model)
        own = options.get("chat_opts")
        params = validate(plain({"modelId": names, "chatOpts": own}), m.ReloadParams)
        reloads = validate(plain(shared), ChatOptions)
        merged: list[Any] = [with_defaults(each, reloads) for _, each in params.models]
        params.chat_opts = merged if several else merged[0]
        hook = callback("on_progress", on_progress)
        return self._submit(
            ReloadCall(self.connection, params, self._state, seconds(timeout), hook)
        )

    def unload(self, model: ModelName | None, timeout: float | None) -> Call[None]:
        name = self._locate(model)
        self.connection.post(partial(self.connection.forget_model, name))
        return self.ask(partial(m.Unload, m.ModelParams(name)), NoneType, timeout)

    def list_models(self, timeout: float | None) -> Call[list[StoredModel]]:
        return self.ask(m.ListModels, list[StoredModel], timeout)

    def describe_model(self, model: ModelName, timeout: float | None) -> Call[StoredModel]:
        return self._in_store(m.DescribeModel, model, StoredModel, timeout)

    def pull_model(
        self, model: ModelName, on_progress: OnProgress | None, timeout: float | None
    ) -> Call[StoredModel]:
        return self._in_store(m.PullModel, model, StoredModel, timeout, on_progress)

    def delete_model(self, model: ModelName, timeout: float | None) -> Call[None]:
        self.connection.post(partial(self._state.note_unloaded, self._name(model)))
        return self._in_store(m.DeleteModel, model, NoneType, timeout)

    def interrupt_generate(self, stream_id: str | None) -> None:
        def interrupt() -> None:
            # The latest first, as one that waits for a load would otherwise fail with that load.
            for call in reversed(self.connection.calls):
                if stream_id in (None, call.uuid):
                    call.interrupt()

        self.connection.post(interrupt)

    def set_log_level(self, level: str, timeout: float | None) -> Call[None]:
        checked = validate({"uuid": "-", "content": level}, m.SetLogLevel).content
        remember = partial(setattr, self._state, "log_level", checked)
        return self.ask(partial(m.SetLogLevel, checked), NoneType, timeout, remember)

    def set_app_config(self, config: Mapping[str, Any], timeout: float | None) -> Call[None]:
        checked = validate(plain(config), AppConfig)
        checked.rename_models(locate_model)
        remember = partial(setattr, self._state, "catalogue", checked)
        return self.ask(partial(m.SetAppConfig, checked), NoneType, timeout, remember)

    def ask(
        self,
        request: Callable[..., m.Request],
        returns: type[T],
        timeout: float | None,
        then: Callable[[], object] = lambda: None,
    ) -> Call[T]:
        return self._submit(ControlCall(self.connection, request, returns, seconds(timeout), then))

    def _with_model(
        self,
        kind: type[m.Request],
        params: m.WorkParams,
        returns: type[T],
        timeout: object,
        on_progress: object = None,
    ) -> Call[T]:
        asked = (kind, params, returns, seconds(timeout), callback("on_progress", on_progress))
        default: ModelKind = "embedding" if kind is m.Embed else "chat"
        call = ModelCall[T](self.connection, self._state, *asked)
        return self._submit(call, None if params.model_id else default)

    def _in_store(
        self,
        kind: type[m.Request],
        model: ModelName,
        returns: type[T],
        timeout: object,
        on_progress: object = None,
    ) -> Call[T]:
        params, hook = m.StoreParams(self._name(model)), callback("on_progress", on_progress)
        return self._submit(
            UnaryCall(self.connection, kind, params, returns, seconds(timeout), hook)
        )

    def _submit(self, call: C, default: ModelKind | None = None) -> C:
        self.connection.submit(call, default)
        return call

    def _locate(self, model: ModelName | None) -> str | None:
        return None if model is None else self._name(model)

    def _name(self, model: object) -> str:
        if model == "":
            raise InvalidRequestError("A model's name cannot be empty", param="model")
        name: str = validate(plain(model), Name)
        catalogue = self._state.catalogue
        if catalogue and any(entry.model_id == name for entry in catalogue.model_list):
            return name
        return locate_model(name)
