"""A client's open calls, and the I/O thread that carries them from worker to worker."""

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
from stoker_protocol import messages as m
from stoker_protocol.client_state import DefaultModel
from stoker_protocol.errors import (
    AbortedError,
    InternalError,
    RequestTimeoutError,
    StokerError,
    error_named,
)
from stoker_protocol.results import ErrorInfo
from stoker_protocol.settings import Address

WorkerEvent = Literal["lost", "back"]
ModelKind = Literal["chat", "embedding"]
StartWorker = Callable[[Callable[[StokerError], object]], object]
"""Sees to it that a worker starts, or else tells why not."""

_TICK = 0.05
_IDLE_TICK = 0.25
_SUMMON_EVERY = 0.25
_LONGEST_TICK = 0.5  # Any more was a suspend or a debugger, which is no one's timeout.


class Connection:
    def __init__(
        self, addresses: list[Address], timeout: float, summon: StartWorker | None = None
    ) -> None:
        """`timeout` is how long a call that has none of its own waits for an absent worker."""
        fill_standard_streams()
        self._summon, self._unsummoned = summon, 0.0
        self.state = ClientState()
        self.restarts = 0
        self._timeout = timeout
        self._calls: dict[Call[Any], None] = {}
        self._awaited: dict[str, Call[Any]] = {}
        self._held: dict[Call[Any], DefaultModel] = {}
        """Calls that name no model, and wait for a `reload` that was made before them."""
        self._restoring: ReloadCall | None = None
        self._subscribers: list[tuple[WorkerEvent, Callable[[], object]]] = []
        self._announcer: CallbackThread | None = None
        self._was_online = False
        self._end: StokerError | None = None
        self._ending = threading.Lock()
        self._pid = os.getpid()
        self._transport = Transport(addresses, self)
        self._commands = CommandQueue()
        self._thread = threading.Thread(target=self._run, name="stoker-io", daemon=True)
        self._thread.start()

    # Any thread may call these.

    @property
    def online(self) -> bool:
        return self._transport.online

    @property
    def responsive(self) -> bool:
        return self._transport.responsive

    @property
    def ended(self) -> bool:
        return self._end is not None

    def post(self, command: Command) -> None:
        self._commands.post(command)

    def submit(self, call: Call[Any], default: ModelKind | None = None) -> None:
        """Start a call. If the client has ended, the call gets the reason.

        A call that names no model says which `default` it takes.
        """
        if os.getpid() != self._pid:
            return call.results.close(AbortedError("A client cannot be used after a fork"))
        with self._ending:
            if self._end is None:
                return self.post(partial(self.start, call, default))
        call.abandon(self._end)

    def subscribe(self, event: WorkerEvent, callback: Callable[[], object]) -> Callable[[], None]:
        subscription = (event, callback)

        def unsubscribe() -> None:
            self._subscribers = [each for each in self._subscribers if each is not subscription]

        self._subscribers.append(subscription)
        return unsubscribe

    def shut_down(self, reason: StokerError) -> None:
        """End every call, and every later one, with `reason`."""
        with self._ending:
            self._end = self._end or reason
        self.post(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    # The rest runs on the I/O thread.

    def start(self, call: Call[Any], default: ModelKind | None = None) -> None:
        if not call.ended:
            self._calls[call] = None
            call.on_start()
            if default:
                self._held[call] = self.state.reloads.model(embeds=default == "embedding")
                self._release(call)
            else:
                self.advance(call)

    def advance(self, call: Call[Any]) -> None:
        if (
            self.online
            and call in self._calls
            and not (call.asked or call.parked or call in self._held)
            and call.wants_reply
        ):
            request = call.next_request()
            try:
                self._transport.send(request)
            except StokerError as error:
                return call.end(error)
            call.asked = request.uuid
            self._awaited[request.uuid] = call

    def withdraw(self, call: Call[Any]) -> None:
        """Stop waiting for the reply to a call's request."""
        self._awaited.pop(call.asked or "", None)
        call.asked = None

    def remove(self, call: Call[Any]) -> None:
        self.withdraw(call)
        self._calls.pop(call, None)
        self._held.pop(call, None)
        if isinstance(call, ReloadCall):
            for each in list(self._held):
                self._release(each)

    def _release(self, call: Call[Any]) -> None:
        """Send a held call once its model has loaded, or fail it as that load did."""
        if (model := self._held.get(call)) and not model.pending:
            del self._held[call]
            if error := model.error:
                call.end(error)
            self.advance(call)

    @property
    def calls(self) -> list[Call[Any]]:
        """The app's own calls."""
        return [call for call in self._calls if call is not self._restoring]

    def forget_model(self, model: str | None) -> None:
        """Neither restore this model nor finish loading it."""
        self.state.note_unloaded(model)
        for call in list(self._calls):
            names = call.params.names if isinstance(call, ReloadCall) else []
            if any(model is None or self.state.is_same_model(model, each) for each in names):
                call.interrupt()

    def on_response(self, response: m.WorkerResponse) -> None:
        if (call := self._awaited.get(response.uuid)) is None:
            return
        call.waited = call.waited_offline = 0.0
        match response:
            case m.InitProgressCallback(content=progress):
                call.on_progress(progress)
                for held in self._held if isinstance(call, ReloadCall) else ():
                    held.waited = held.waited_offline = 0.0
                    held.on_progress(progress)
            case m.Throw(content=ErrorInfo(name="WorkerUnavailableError")):
                self.withdraw(call)
                call.on_turned_away()
            case m.Throw(content=thrown):
                self.withdraw(call)
                call.on_throw(error_named(thrown.name, thrown.message, thrown.details))
            case m.Return(content=content) | m.Heartbeat(content=content):
                self.withdraw(call)
                try:
                    call.on_return(content)
                except ValueError as cause:
                    call.end(InternalError(f"The worker's reply cannot be read: {cause}"))
        self.advance(call)

    def on_offline(self, *, drained: bool) -> None:
        for call in list(self._calls):
            call.on_lost(drained=drained)
            call.parked = False
            self.withdraw(call)
        self._announce("lost")

    def on_online(self, *, new_worker: bool, stopped: bool) -> None:
        self.restarts += new_worker
        waiting = list(self._calls)
        self._restore()
        for call in waiting:
            call.on_back(new_worker=new_worker, stopped=stopped)
            self.advance(call)
        if self._was_online:
            self._announce("back")
        self._was_online = True

    def on_refused(self, error: StokerError) -> None:
        for call in list(self._calls):
            call.end(error)

    def _restore(self) -> None:
        state = self.state
        if state.log_level:
            self.start(ControlCall(self, partial(m.SetLogLevel, state.log_level), NoneType))
        if state.catalogue:
            self.start(ControlCall(self, partial(m.SetAppConfig, state.catalogue), NoneType))
        last = self._restoring
        if last and last.params is state.loaded and last.crashes >= m.CRASHES_TO_FAIL:
            return  # This model kills every worker that loads it.
        if state.loaded and (last is None or last.ended):
            self._restoring = ReloadCall(self, state.loaded, None)
            self.start(self._restoring)

    def _announce(self, event: WorkerEvent) -> None:
        log.info("The worker is %s", event)
        for subscribed, callback in self._subscribers:
            if subscribed == event:
                self._announcer = self._announcer or CallbackThread()
                self._announcer.send(callback)

    def _run(self) -> None:
        try:
            last_tick = time.monotonic()
            self._call_for_a_worker()
            while self._end is None:
                idle = self.online and not self._calls
                self._commands.wait(self._transport.sockets, _IDLE_TICK if idle else _TICK)
                if (elapsed := time.monotonic() - last_tick) >= _TICK:
                    last_tick += elapsed
                    self._age(elapsed)
                self._transport.receive()
                self._obey()
        except Exception as cause:
            log.exception("The client's I/O thread failed")
            self.shut_down(InternalError(f"The client failed: {cause!r}"))
        finally:
            self._transport.close()
            self._obey()
            for call in list(self._calls):
                call.abandon(self._end)
            self._commands.close()
            if self._announcer:
                self._announcer.errands.close()

    def _obey(self) -> None:
        while command := self._commands.take():
            command()

    def _age(self, elapsed: float) -> None:
        if self._transport.may_have_lapsed(elapsed):
            self._restore()
        seconds = min(elapsed, _LONGEST_TICK)
        self._transport.age(seconds, busy=bool(self._calls))
        self._unsummoned += seconds
        if self._calls and not self.online and self._unsummoned > _SUMMON_EVERY:
            self._call_for_a_worker()
        for call in list(self._calls):
            call.age(seconds)
            if error := self._overdue(call):
                call.end(error)

    def _call_for_a_worker(self) -> None:
        self._unsummoned = 0.0
        if self._summon:
            self._summon(lambda error: self.post(partial(self._give_up_waiting, error)))

    def _give_up_waiting(self, error: StokerError) -> None:
        if not self.online:
            self.on_refused(error)

    def _overdue(self, call: Call[Any]) -> StokerError | None:
        if call.timeout is None:
            overdue = call.waited_offline > self._timeout
            return self._transport.absence(self._timeout) if overdue else None
        if call.waited <= call.timeout:
            return None
        if not self.responsive:
            return self._transport.absence(call.timeout)
        return RequestTimeoutError(f"The call made no progress for {call.timeout:g} s")
