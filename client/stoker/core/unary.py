"""Calls that have one request and one reply, and make the worker do work."""

from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any, TypeVar

import msgspec

from stoker.core.call import CallConnection, ComputeCall, ControlCall, OnProgress
from stoker.core.client_state import ClientState
from stoker_protocol import messages as m
from stoker_protocol.client_state import ReloadAttempt, kind_needed_by
from stoker_protocol.errors import AbortedError, StateLostError, StokerError, WorkerUnavailableError
from stoker_protocol.results import ModelInfo

T = TypeVar("T")


class UnaryCall(ComputeCall[T]):
    """A call with one reply. If it ends before the reply, it interrupts the worker's work."""

    def __init__(
        self,
        connection: CallConnection,
        kind: Callable[..., m.Request],
        params: Any,
        returns: type[T],
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        super().__init__(connection, timeout, on_progress)
        self.params = params
        self._kind, self._returns = kind, returns
        self._sent = False

    def next_request(self) -> m.Request:
        self._sent = True
        if hasattr(self.params, "crashes"):  # Model store requests have no `crashes` field.
            self.params.crashes = self.crashes
        return self._kind(self.params, uuid=self.uuid, client_id=self.client_id)

    def on_return(self, content: object) -> None:
        self._sent = False
        answer = msgspec.convert(content, self._returns)
        self._update_state(answer)
        self._deliver(self.results.put, answer)
        self.end()

    def end(self, error: StokerError | None = None) -> None:
        super().end(error)
        if self._sent:
            self._sent = False
            params = m.OptionalStreamParams(self.uuid)
            interrupt_request = partial(m.InterruptGenerate, params, client_id=self.client_id)
            self._connection.start(ControlCall(self._connection, interrupt_request, NoneType))

    def _update_state(self, answer: T) -> None:
        """Record in the client's state whatever a later worker will need."""


class ModelCall(UnaryCall[T]):
    """A unary call that uses a model. The model and its options are fixed when the call starts."""

    def __init__(self, connection: CallConnection, state: ClientState, *arguments: Any) -> None:
        super().__init__(connection, *arguments)
        self._state = state

    def on_start(self) -> None:
        self._bound_model = self._state.bind_model(
            self.params.model_id, kind_needed_by(self.params)
        )

    def next_request(self) -> m.Request:
        self.params.model_id, self.params.chat_opts = self._bound_model()
        return super().next_request()


class ReloadCall(UnaryCall[Any]):
    """Loads one or more models."""

    def __init__(
        self,
        connection: CallConnection,
        params: m.ReloadParams,
        state: ClientState | None,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        """With `state`, the models become the client's defaults once they have loaded."""
        returns = list[ModelInfo] if isinstance(params.model_id, list) else ModelInfo
        super().__init__(connection, m.Reload, params, returns, timeout, on_progress)
        self._state = state
        self._attempt: ReloadAttempt | None = None

    def on_start(self) -> None:
        if self._state:
            self._attempt = self._state.reloads.begin(self.params.names)

    def end(self, error: StokerError | None = None) -> None:
        if self._state and self._attempt:
            self._state.reloads.fail(self._attempt, error or AbortedError("It was cancelled"))
        super().end(error)

    def _update_state(self, answer: Any) -> None:
        if self._state and self._attempt:
            infos = answer if isinstance(answer, list) else [answer]
            for (_, options), info in zip(self.params.models, infos, strict=True):
                self._state.record_loaded(options, info)
            self._state.reloads.succeed(self._attempt, infos)


class ForwardCall(ModelCall[int]):
    """`forward_tokens_and_sample`. It resends the whole sequence only if the worker has lost it."""

    def on_start(self) -> None:
        super().on_start()
        self._conversation = self._state.conversation
        self.params.position = len(self._conversation.tokens)
        self._all_tokens = [*self._conversation.tokens, *self.params.input_ids]

    def on_throw(self, error: StokerError) -> None:
        if not isinstance(error, StateLostError):
            return self.end(error)
        self.params.position, self.params.input_ids = 0, self._all_tokens
        self._end_if_reset()

    def on_reconnect(self, *, new_worker: bool, stopped: bool) -> None:
        super().on_reconnect(new_worker=new_worker, stopped=stopped)
        self._end_if_reset()

    def _end_if_reset(self) -> None:
        """Abort after a `reset_chat`, since resending would restore the cleared sequence."""
        if self._conversation is not self._state.conversation:
            self.end(AbortedError("`reset_chat` has cleared this call's sequence"))

    def _update_state(self, answer: int) -> None:
        self._conversation.tokens = self._all_tokens


class AtMostOnceCall(UnaryCall[T]):
    """A call that may have side effects, so it fails instead of being sent twice."""

    def on_unavailable(self) -> None:
        self._sent = False
        self.end(WorkerUnavailableError("The worker was lost. The request may have run."))

    def on_disconnect(self, *, drained: bool) -> None:
        if self.pending_uuid:
            self.on_unavailable()
