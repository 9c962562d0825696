"""Checks an app's arguments and starts its calls, on the app's thread. Both faces wait on these."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import NoneType
from typing import Any, TypeVar

import msgspec

from stoker.core.call import Call, OnProgress, Question
from stoker.core.connection import Connection
from stoker.core.generation import Generation
from stoker.core.load import Load
from stoker.keywords import ModelName
from stoker.places import locate_model
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import AppConfig, ChatOptions, Name
from stoker_protocol.requests import Body, without_noise
from stoker_protocol.results import ModelInfo, Pulse, Status

T = TypeVar("T")


class Desk:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def generate(
        self,
        kind: type[Body],
        arguments: Mapping[str, Any],
        make: Callable[..., Generation] = Generation,
    ) -> Generation:
        fields = dict(arguments)
        hooks = {name: _callback(name, fields.pop(name, None)) for name in _HOOKS}
        timeout = _seconds(fields.pop("timeout", None))
        extra = fields.pop("extra_body", None) or {}
        if not isinstance(extra, Mapping) or "stream" in extra:
            message = "`extra_body` must be a mapping, without `stream`"
            raise InvalidRequestError(message, param="extra_body")
        fields |= extra
        body = validate(without_noise(plain(fields)), kind)
        body.model = body.model and self._locate(body.model)
        generation = make(self.connection, body, timeout=timeout, **hooks)
        self.connection.submit(generation, partial(generation.begin, self.connection.wishes))
        return generation

    def reload(
        self,
        model: ModelName,
        options: Mapping[str, Any],
        on_progress: OnProgress | None,
        timeout: float | None,
    ) -> Call[ModelInfo]:
        params = m.ReloadParams(self._locate(model), validate(plain(options), ChatOptions))
        hook = _callback("on_progress", on_progress)
        load = Load(self.connection, params, self.connection.wishes, _seconds(timeout), hook)
        self.connection.submit(load)
        return load

    def unload(self, model: ModelName | None, timeout: float | None) -> Call[None]:
        name = None if model is None else self._locate(model)
        self.connection.post(partial(self.connection.forget_model, name))
        return self._ask(partial(m.Unload, m.ModelParams(name)), NoneType, timeout)

    def interrupt_generate(self, stream_id: str | None) -> None:
        def interrupt() -> None:
            for call in self.connection.calls:
                if stream_id in (None, call.uuid):
                    call.interrupt()

        self.connection.post(interrupt)

    def set_log_level(self, level: str, timeout: float | None) -> Call[None]:
        checked = validate({"uuid": "-", "content": level}, m.SetLogLevel).content
        remember = partial(setattr, self.connection.wishes, "log_level", checked)
        return self._ask(partial(m.SetLogLevel, checked), NoneType, timeout, remember)

    def set_app_config(self, config: Mapping[str, Any], timeout: float | None) -> Call[None]:
        checked = validate(plain(config), AppConfig)
        for entry in checked.model_list:
            entry.model = locate_model(entry.model)
        remember = partial(setattr, self.connection.wishes, "catalogue", checked)
        return self._ask(partial(m.SetAppConfig, checked), NoneType, timeout, remember)

    def keep_alive(self, timeout: float | None) -> Call[Pulse]:
        return self._ask(m.KeepAlive, Pulse, timeout)

    def status(self, timeout: float | None) -> Call[Status]:
        return self._ask(m.GetStatus, Status, timeout)

    def _ask(
        self,
        request: Callable[..., m.Request],
        returns: type[T],
        timeout: float | None,
        then: Callable[[], object] = lambda: None,
    ) -> Call[T]:
        question = Question(self.connection, request, returns, _seconds(timeout), then)
        self.connection.submit(question)
        return question

    def _locate(self, model: ModelName) -> str:
        name: str = validate(plain(model), Name)
        catalogue = self.connection.wishes.catalogue
        if catalogue and any(entry.model_id == name for entry in catalogue.model_list):
            return name
        return locate_model(name)


_HOOKS = ("on_token", "on_progress")


def plain(value: object) -> Any:
    """Turn an app's objects into plain data, such as the message of an earlier answer."""
    try:
        return msgspec.to_builtins(value, builtin_types=(bytes, bytearray), enc_hook=_unwrap)
    except RecursionError:
        raise InvalidRequestError("The request is nested too deeply, or holds itself") from None
    except TypeError as cause:
        raise InvalidRequestError(str(cause)) from None


def _unwrap(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "tolist"):  # Pydantic's and numpy's.
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"A request cannot hold a value of the type {type(value).__name__}")


def _callback(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise InvalidRequestError(f"`{name}` must be a function", param=name)
    return value


def _seconds(timeout: object) -> float | None:
    if timeout is None or (isinstance(timeout, int | float) and 0 < timeout <= math.inf):
        return timeout
    raise InvalidRequestError(
        f"`timeout` must be seconds above 0, not {timeout!r}", param="timeout"
    )
