"""Validates the arguments of each API method and starts its call, on the caller's thread."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from types import NoneType
from typing import Any, TypeVar

from stoker.config.chat_template import read_chat_templates
from stoker.config.paths import locate_model
from stoker.core.arguments import (
    ModelName,
    build_request_body,
    check_callback,
    check_seconds,
    to_plain,
    to_plain_messages,
)
from stoker.core.call import Call, ControlCall, OnProgress
from stoker.core.connection import Connection
from stoker.core.durable import DurableCall
from stoker.core.generation import GenerationCall, Token
from stoker.core.unary import AtMostOnceCall, ForwardCall, ModelCall, ReloadCall, UnaryCall
from stoker_protocol import messages as m
from stoker_protocol.client_state import ModelKind, kind_needed_by
from stoker_protocol.codec import validate
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import AppConfig, ChatOptions, Name, with_defaults
from stoker_protocol.requests import Body, ChatCompletionRequest
from stoker_protocol.rerank import RerankRequest, RerankResponse
from stoker_protocol.results import GenerateProgress, StoredModel

T = TypeVar("T")
C = TypeVar("C", bound=Call[Any])


class CallFactory:
    """Creates and submits the calls that `Client` waits for and `AsyncClient` awaits."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._state = connection.state

    def generate(
        self,
        kind: type[Body],
        arguments: Mapping[str, Any],
        call_type: Callable[..., GenerationCall] | None = None,
    ) -> GenerationCall:
        """Start a chat or text completion. `call_type` can be a subclass of `GenerationCall`."""
        fields = dict(arguments)
        options = _pop_call_options(fields)
        body = build_request_body(fields, kind)
        body.model = self._model_id(body.model)
        call_type = call_type or (DurableCall if body.durable else GenerationCall)
        generation = call_type(self.connection, body, state=self._state, **options)
        return self._submit(generation, None if body.model else "chat")

    def attach(
        self,
        body: Body,
        answer_id: str,
        after: int,
        keywords: Mapping[str, Any],
        call_type: Callable[..., DurableCall] = DurableCall,
    ) -> DurableCall:
        """Start to read the durable answer that `body` describes."""
        options = _pop_call_options(unknown := dict(keywords))
        for name in unknown:
            raise InvalidRequestError(f"A journaled answer takes no `{name}`", param=name)
        after = validate(
            to_plain({"sessionId": body.durable, "after": after}), m.AttachParams
        ).after
        options |= {"state": self._state, "answer_id": answer_id, "after": after}
        return self._submit(call_type(self.connection, body, **options))

    def generate_text(
        self,
        given: object,
        on_message: Callable[[GenerateProgress], object] | None,
        interval: int,
        keywords: Mapping[str, Any],
    ) -> Call[str]:
        """Start the completion behind `Client.generate`, which continues the built-in chat."""
        validate({"input": "", "streamInterval": interval}, m.GenerateParams)
        conversation, steps, text = self._state.conversation, count(1), ""
        request = conversation.build_request(to_plain_messages(given), keywords)
        on_token = check_callback("on_token", request.get("on_token"))
        on_message = check_callback("on_message", on_message)

        def handle_token(token: Token) -> None:
            nonlocal text
            text += token.text if token.part == "content" else ""
            if on_token:
                on_token(token)
            if on_message and interval and (step := next(steps)) % interval == 0:
                on_message(GenerateProgress(step, text))

        generation = self.generate(
            ChatCompletionRequest, request | {"on_token": handle_token, "stream": None}
        )
        generation.finish = partial(conversation.record_answer, request)
        return generation

    def get_message(self, model: ModelName | None) -> str:
        return self._state.last_answers.message(self._model_id(model))

    def runtime_stats_text(self, model: ModelName | None) -> str:
        return self._state.last_answers.stats(self._model_id(model))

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
        fields = {"inputIds": input_ids, "isPrefill": is_prefill, "modelId": self._model_id(model)}
        params = validate(to_plain(fields), m.ForwardParams)
        arguments = (m.ForwardTokensAndSample, params, int, check_seconds(timeout))
        call = ForwardCall(self.connection, self._state, *arguments)
        return self._submit(call, None if params.model_id else "chat")

    def embed(self, arguments: Mapping[str, Any]) -> Call[CreateEmbeddingResponse]:
        fields = dict(arguments)
        timeout, on_progress = fields.pop("timeout", None), fields.pop("on_progress", None)
        body = build_request_body(fields, EmbeddingRequest)
        params = m.EmbeddingParams(self._model_id(body.model), request=body)
        return self._model_call(m.Embed, params, CreateEmbeddingResponse, timeout, on_progress)

    def rerank(self, arguments: Mapping[str, Any]) -> Call[RerankResponse]:
        fields = dict(arguments)
        timeout, on_progress = fields.pop("timeout", None), fields.pop("on_progress", None)
        body = build_request_body(fields, RerankRequest)
        params = m.RerankParams(self._model_id(body.model), request=body)
        return self._model_call(m.Rerank, params, RerankResponse, timeout, on_progress)

    def tokenize(
        self,
        text: str | None,
        model: ModelName | None,
        timeout: float | None,
        chat: Mapping[str, Any],
    ) -> Call[list[int]]:
        fields: dict[str, Any] = {"text": text, "messages": [] if chat else None}
        params = validate(to_plain(fields), m.TokenizeParams)
        params.model_id, params.messages = self._model_id(model), None
        params.request = build_request_body(chat, ChatCompletionRequest) if chat else None
        return self._model_call(m.Tokenize, params, list[int], timeout)

    def detokenize(
        self, tokens: Sequence[int], model: ModelName | None, timeout: float | None
    ) -> Call[str]:
        fields = {"tokens": tokens, "modelId": self._model_id(model)}
        params = validate(to_plain(fields), m.DetokenizeParams)
        return self._model_call(m.Detokenize, params, str, timeout)

    def custom_request(self, name: str, message: object, timeout: float | None) -> Call[Any]:
        fields = {"requestName": name, "requestMessage": message}
        params = validate(to_plain(fields), m.CustomParams)
        return self._submit(
            AtMostOnceCall(self.connection, m.CustomRequest, params, object, check_seconds(timeout))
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
        resolve = self._resolve_name
        names = [*map(resolve, model)] if isinstance(model, list | tuple) else resolve(model)
        per_model = options.get("chat_opts")
        params = validate(to_plain({"modelId": names, "chatOpts": per_model}), m.ReloadParams)
        defaults = validate(to_plain(shared), ChatOptions)
        merged: list[Any] = [with_defaults(each, defaults) for _, each in params.models]
        read_chat_templates(merged)
        for each in merged:
            each.rename_models(locate_model)
        params.chat_opts = merged if several else merged[0]
        on_progress, timeout = check_callback("on_progress", on_progress), check_seconds(timeout)
        return self._submit(ReloadCall(self.connection, params, self._state, timeout, on_progress))

    def unload(self, model: ModelName | None, timeout: float | None) -> Call[None]:
        name = self._model_id(model)
        self.connection.post(partial(self.connection.forget_model, name))
        return self.ask(partial(m.Unload, m.ModelParams(name)), NoneType, timeout)

    def list_models(self, timeout: float | None) -> Call[list[StoredModel]]:
        return self.ask(m.ListModels, list[StoredModel], timeout)

    def describe_model(self, model: ModelName, timeout: float | None) -> Call[StoredModel]:
        return self._store_call(m.DescribeModel, model, StoredModel, timeout)

    def pull_model(
        self, model: ModelName, on_progress: OnProgress | None, timeout: float | None
    ) -> Call[StoredModel]:
        return self._store_call(m.PullModel, model, StoredModel, timeout, on_progress)

    def delete_model(self, model: ModelName, timeout: float | None) -> Call[None]:
        self.connection.post(partial(self._state.record_unloaded, self._resolve_name(model)))
        return self._store_call(m.DeleteModel, model, NoneType, timeout)

    def interrupt_generate(self, stream_id: str | None) -> None:
        def interrupt() -> None:
            # Interrupt the newest call first. A call that is waiting for an earlier `reload` would
            # otherwise fail with that reload's error.
            for call in reversed(self.connection.calls):
                if stream_id in (None, call.uuid):
                    call.interrupt()

        self.connection.post(interrupt)

    def set_log_level(self, level: str, timeout: float | None) -> Call[None]:
        checked = validate({"uuid": "-", "content": level}, m.SetLogLevel).content
        save_in_state = partial(setattr, self._state, "log_level", checked)
        return self.ask(partial(m.SetLogLevel, checked), NoneType, timeout, save_in_state)

    def set_app_config(self, config: Mapping[str, Any], timeout: float | None) -> Call[None]:
        checked = validate(to_plain(config), AppConfig)
        checked.rename_models(locate_model)
        read_chat_templates(entry.overrides for entry in checked.model_list)
        save_in_state = partial(setattr, self._state, "catalogue", checked)
        return self.ask(partial(m.SetAppConfig, checked), NoneType, timeout, save_in_state)

    def ask(
        self,
        request: Callable[..., m.Request],
        returns: type[T],
        timeout: float | None,
        on_success: Callable[[], object] = lambda: None,
    ) -> Call[T]:
        """Start a control request, which needs no model and is safe to send again."""
        return self._submit(
            ControlCall(self.connection, request, returns, check_seconds(timeout), on_success)
        )

    def _model_call(
        self,
        kind: type[m.Request],
        params: m.WorkParams,
        returns: type[T],
        timeout: object,
        on_progress: object = None,
    ) -> Call[T]:
        seconds, callback = check_seconds(timeout), check_callback("on_progress", on_progress)
        call = ModelCall[T](self.connection, self._state, kind, params, returns, seconds, callback)
        return self._submit(call, None if params.model_id else kind_needed_by(params))

    def _store_call(
        self,
        kind: type[m.Request],
        model: ModelName,
        returns: type[T],
        timeout: object,
        on_progress: object = None,
    ) -> Call[T]:
        params = m.StoreParams(self._resolve_name(model))
        callback, seconds = check_callback("on_progress", on_progress), check_seconds(timeout)
        return self._submit(UnaryCall(self.connection, kind, params, returns, seconds, callback))

    def _submit(self, call: C, default: ModelKind | None = None) -> C:
        self.connection.submit(call, default)
        return call

    def _model_id(self, model: ModelName | None) -> str | None:
        return None if model is None else self._resolve_name(model)

    def _resolve_name(self, model: object) -> str:
        """Keep a catalogue id as it is, and make a relative path absolute for the worker."""
        if model == "":
            raise InvalidRequestError("A model's name cannot be empty", param="model")
        name: str = validate(to_plain(model), Name)
        catalogue = self._state.catalogue
        if catalogue and any(entry.model_id == name for entry in catalogue.model_list):
            return name
        return locate_model(name)


def _pop_call_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove and check the keywords that belong to the call, and not to its request."""
    names = ("on_token", "on_progress")
    callbacks = {name: check_callback(name, fields.pop(name, None)) for name in names}
    return callbacks | {"timeout": check_seconds(fields.pop("timeout", None))}
