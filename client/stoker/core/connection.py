"""The client's I/O thread, which sends each call's requests and resends them after a restart."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any, Literal

from stoker.core.call import Call, ControlCall
from stoker.core.channels import CallbackThread, Command, CommandQueue
from stoker.core.client_state import ClientState
from stoker.core.logs import fill_standard_streams, log
from stoker.core.transport import Transport
from stoker.core.unary import ReloadCall
from stoker.core.worker_state import StateSubscription, WorkerState, current_state
from stoker_protocol import messages as m
from stoker_protocol.client_state import DefaultModel, ModelKind
from stoker_protocol.errors import (
    AbortedError,
    InternalError,
    RequestTimeoutError,
    StokerError,
    error_named,
)
from stoker_protocol.results import ErrorInfo, Suspension
from stoker_protocol.settings import Address

WorkerEvent = Literal["lost", "back"]
StartWorker = Callable[[Callable[[StokerError], object]], object]
"""Starts a worker if none is running. If that fails, it passes the error to its argument."""

_TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 0.25
_START_RETRY_SECONDS = 0.25
# A longer gap between ticks means that the process was suspended or paused in a debugger. That time
# does not count towards timeouts.
_MAX_TICK_SECONDS = 0.5


class Connection:
    """Tracks a client's open calls, routes replies to them, and enforces their timeouts."""

    def __init__(
        self, addresses: list[Address], timeout: float, start_worker: StartWorker | None = None
    ) -> None:
        """`timeout` is how long a call without its own timeout waits while there is no worker."""
        fill_standard_streams()
        self._start_worker, self._seconds_since_launch = start_worker, 0.0
        self.state = ClientState()
        self.restarts = 0
        self.fails_over = len(addresses) > 1
        self._timeout = timeout
        self._calls: dict[Call[Any], None] = {}
        """The open calls, in the order that they started. The dict is used as an ordered set."""
        self._pending: dict[str, Call[Any]] = {}
        """The calls that are waiting for a reply, by the uuid of their request."""
        self._waiting_for_model: dict[Call[Any], DefaultModel] = {}
        """Calls that name no model, and are waiting for an earlier `reload` to finish."""
        self._restore_call: ReloadCall | None = None
        """The `reload` that the connection itself sent to restore the client's models."""
        self._subscribers: list[tuple[WorkerEvent, Callable[[], object]]] = []
        self._state_subscriptions: dict[StateSubscription, None] = {}
        self._rejection: StokerError | None = None
        """Why no worker could be started or used, until one is connected."""
        self._event_thread: CallbackThread | None = None
        self._was_online = False
        self._close_reason: StokerError | None = None
        self._close_lock = threading.Lock()
        self._pid = os.getpid()
        self._transport = Transport(addresses, self)
        self._commands = CommandQueue()
        self._thread = threading.Thread(target=self._run, name="stoker-io", daemon=True)
        self._thread.start()

    # Any thread may call the methods below.

    @property
    def online(self) -> bool:
        return self._transport.online

    @property
    def responsive(self) -> bool:
        return self._transport.responsive

    @property
    def suspensions(self) -> list[Suspension]:
        return self._transport.suspensions

    @property
    def ended(self) -> bool:
        return self._close_reason is not None

    def post(self, command: Command) -> None:
        self._commands.post(command)

    def submit(self, call: Call[Any], default: ModelKind | None = None) -> None:
        """Start a call. If the connection is shut down, the call fails with the reason.

        For a call that names no model, `default` says which kind of default model it needs.
        """
        if os.getpid() != self._pid:
            return call.reject(AbortedError("A client cannot be used after a fork"))
        with self._close_lock:
            if self._close_reason is None:
                return self.post(partial(self.start, call, default))
        call.abandon(self._close_reason)

    def subscribe(self, event: WorkerEvent, callback: Callable[[], object]) -> Callable[[], None]:
        """Run `callback` on each such event. Returns a function that unsubscribes it."""
        subscription = (event, callback)

        def unsubscribe() -> None:
            self._subscribers = [each for each in self._subscribers if each is not subscription]

        self._subscribers.append(subscription)
        return unsubscribe

    def subscribe_to_state(self, callback: Callable[[WorkerState], object]) -> Callable[[], None]:
        """Run `callback` with the current state and each new one. Returns what unsubscribes it."""
        self._state_subscriptions[subscription := StateSubscription(callback)] = None
        self.post(lambda: None)  # Wake the I/O thread.
        if self._close_reason and not self._thread.is_alive():
            callback(WorkerState("stopped", self._close_reason.message))
        return partial(self._state_subscriptions.pop, subscription, None)

    def shut_down(self, reason: StokerError) -> None:
        """Stop the I/O thread, and fail all open and future calls with `reason`."""
        with self._close_lock:
            self._close_reason = self._close_reason or reason
        self.post(lambda: None)  # Wake the I/O thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    # The methods below run on the I/O thread.

    def start(self, call: Call[Any], default: ModelKind | None = None) -> None:
        if not call.ended:
            self._calls[call] = None
            call.on_start()
            if default:
                self._waiting_for_model[call] = self.state.reloads.model(default)
                self._send_if_model_ready(call)
            else:
                self.send_next(call)

    def send_next(self, call: Call[Any]) -> None:
        """Send the call's next request, if a worker is connected and the call is ready."""
        if (
            self.online
            and call in self._calls
            and not (call.pending_uuid or call.deferred or call in self._waiting_for_model)
            and call.ready_to_send
        ):
            request = call.next_request()
            try:
                self._transport.send(request)
            except StokerError as error:
                return call.end(error)
            call.pending_uuid, call.request_type = request.uuid, type(request)
            self._pending[request.uuid] = call

    def drop_request(self, call: Call[Any]) -> None:
        """Stop waiting for the reply to a call's request. A late reply is ignored."""
        self._pending.pop(call.pending_uuid or "", None)
        call.pending_uuid = None

    def remove(self, call: Call[Any]) -> None:
        self.drop_request(call)
        self._calls.pop(call, None)
        self._waiting_for_model.pop(call, None)
        if isinstance(call, ReloadCall):
            for each in list(self._waiting_for_model):
                self._send_if_model_ready(each)

    def _send_if_model_ready(self, call: Call[Any]) -> None:
        """Send a waiting call if its model has loaded, or fail it with the load's error."""
        if (model := self._waiting_for_model.get(call)) and not model.pending:
            del self._waiting_for_model[call]
            if error := model.error:
                call.end(error)
            self.send_next(call)

    @property
    def calls(self) -> list[Call[Any]]:
        """The open calls, without the `reload` that restores the client's models."""
        return [call for call in self._calls if call is not self._restore_call]

    def forget_model(self, model: str | None) -> None:
        """Stop loading this model, or all if it is None, and do not restore it after a restart."""
        self.state.record_unloaded(model)
        for call in list(self._calls):
            names = call.params.names if isinstance(call, ReloadCall) else []
            if any(model is None or self.state.is_same_model(model, each) for each in names):
                call.interrupt()

    def on_response(self, response: m.WorkerResponse) -> None:
        if (call := self._pending.get(response.uuid)) is None:
            return
        call.seconds_waiting = call.seconds_offline = 0.0
        match response:
            case m.InitProgressCallback(content=progress):
                waiting = self._waiting_for_model if isinstance(call, ReloadCall) else ()
                for each in (call, *waiting):
                    each.seconds_waiting = each.seconds_offline = 0.0
                    each.suspension_notice = progress.text if progress.suspended else None
                    each.progress = progress
                    each.on_progress(progress)
                self._publish_state()
            case m.Throw(content=ErrorInfo(name="WorkerUnavailableError")):
                self.drop_request(call)
                call.on_unavailable()
            case m.Throw(content=thrown):
                self.drop_request(call)
                call.on_throw(error_named(thrown.name, thrown.message, thrown.details))
            case m.Return(content=content) | m.Heartbeat(content=content):
                call.suspension_notice = call.progress = None
                self.drop_request(call)
                try:
                    call.on_return(content)
                except ValueError as cause:
                    call.end(InternalError(f"The worker's reply cannot be read: {cause}"))
        self.send_next(call)

    def on_offline(self, *, drained: bool) -> None:
        for call in list(self._calls):
            call.lost_a_reply |= call.pending_uuid is not None
            call.on_disconnect(drained=drained)
            call.deferred = False
            self.drop_request(call)
        self._notify("lost")

    def on_online(self, *, new_worker: bool, stopped: bool) -> None:
        self.restarts += new_worker
        self._rejection = None
        open_calls = list(self._calls)
        self._restore_state()
        for call in open_calls:
            call.on_reconnect(new_worker=new_worker, stopped=stopped)
            self.send_next(call)
        if self._was_online:
            self._notify("back")
        self._was_online = True

    def on_rejected(self, error: StokerError) -> None:
        self._rejection = error
        for call in list(self._calls):
            call.end(error)

    def _restore_state(self) -> None:
        """Send the worker the client's log level, catalogue and models again."""
        state = self.state
        if state.log_level:
            self.start(ControlCall(self, partial(m.SetLogLevel, state.log_level), NoneType))
        if state.catalogue:
            self.start(ControlCall(self, partial(m.SetAppConfig, state.catalogue), NoneType))
        last = self._restore_call
        if last and last.params is state.loaded and last.crashes >= m.CRASHES_TO_FAIL:
            return  # Loading this model has crashed several workers, so do not try again.
        if state.loaded and (last is None or last.ended):
            self._restore_call = ReloadCall(self, state.loaded, None)
            self.start(self._restore_call)

    def _notify(self, event: WorkerEvent) -> None:
        log.info("The worker is %s", event)
        for subscribed, callback in self._subscribers:
            if subscribed == event:
                self._send_event(callback)

    def _publish_state(self) -> None:
        if not (subscriptions := self._state_subscriptions.copy()):
            return
        if error := self._close_reason or self._rejection:
            state = WorkerState("stopped", error.message)
        else:
            state = current_state(self._transport, self._calls, was_online=self._was_online)
        for each in subscriptions:
            if each.state != state:
                each.state = state
                self._send_event(partial(each.callback, state))

    def _send_event(self, callback: Callable[[], object]) -> None:
        self._event_thread = self._event_thread or CallbackThread()
        self._event_thread.send(callback)

    def _run(self) -> None:
        try:
            last_tick = time.monotonic()
            self._request_worker_start()
            while self._close_reason is None:
                idle = self.online and not self._calls
                # A command or a frame ends this wait at once. The timeout only drives the timers.
                timeout = _IDLE_TICK_SECONDS if idle else _TICK_SECONDS
                self._commands.wait(self._transport.sockets, timeout)
                if (elapsed := time.monotonic() - last_tick) >= _TICK_SECONDS:
                    last_tick += elapsed
                    self._tick(elapsed)
                self._transport.receive()
                self._run_commands()
                self._publish_state()
        except Exception as cause:
            log.exception("The client's I/O thread failed")
            self.shut_down(InternalError(f"The client failed: {cause!r}"))
        finally:
            self._transport.close()
            self._run_commands()
            for call in list(self._calls):
                call.abandon(self._close_reason)
            self._commands.close()
            self._publish_state()
            if self._event_thread:
                self._event_thread.close()

    def _run_commands(self) -> None:
        while command := self._commands.take():
            command()

    def _tick(self, elapsed: float) -> None:
        """Advance the timers for pings, reconnection, starting a worker and call timeouts."""
        if self._transport.lease_may_have_expired(elapsed):
            self._restore_state()
        seconds = min(elapsed, _MAX_TICK_SECONDS)
        self._transport.tick(seconds, busy=bool(self._calls))
        self._seconds_since_launch += seconds
        if self._calls and not self.online and self._seconds_since_launch > _START_RETRY_SECONDS:
            self._request_worker_start()
        for call in list(self._calls):
            call.tick(seconds)
            if error := self._timeout_error(call):
                call.end(error)

    def _request_worker_start(self) -> None:
        self._seconds_since_launch = 0.0
        if self._start_worker:
            self._start_worker(lambda error: self.post(partial(self._on_start_failed, error)))

    def _on_start_failed(self, error: StokerError) -> None:
        if not self.online:
            self.on_rejected(error)

    def _timeout_error(self, call: Call[Any]) -> StokerError | None:
        if call.timeout is None or call.suspension_notice:
            timed_out = call.seconds_offline > self._timeout
            return self._transport.unavailable_error(self._timeout) if timed_out else None
        if call.seconds_waiting <= call.timeout:
            return None
        if not self.responsive:
            return self._transport.unavailable_error(call.timeout)
        return RequestTimeoutError(f"The call made no progress for {call.timeout:g} s")
