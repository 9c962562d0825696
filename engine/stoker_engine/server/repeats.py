"""Runs a request once, however often it is sent.

After a lost connection, a client sends each unanswered request again under its uuid.
"""

from collections.abc import Callable

from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.server.call import Call, Relay
from stoker_protocol import messages as m
from stoker_protocol.errors import AbortedError, PluginError, StokerError

# Running any other kind again after it has ended changes nothing.
_HAVE_EFFECTS = (m.Generate, m.ForwardTokensAndSample, m.CustomRequest, m.DeleteModel, m.ResetChat)
_MOST_KEPT, _MOST_KEPT_BYTES = 1024, 2**20
# The reply is encoded on the event loop for each waiting repeat, so only the latest few may wait.
_MOST_WAITING = 4


class Exchange:
    """A request and its repeats. Each gets the one outcome, and the latest gets the progress."""

    def __init__(self, call: Call, request: m.Request) -> None:
        self.first, self.request = call, request
        self.uuid, self.size = call.uuid, call.size
        self.encoding = call.encoding
        self.result: object = None
        self.error: StokerError | None = None
        self.ended = False
        self.on_end: list[Callable[[Exchange], None]] = []
        self._calls = [call]

    def join(self, call: Call) -> None:
        if self.ended:
            return self._answer(call)
        self._calls.append(call)
        if len(self._calls) > _MOST_WAITING:
            self._calls.pop(0).fail(AbortedError("A later repeat of this request gets its reply"))

    def reply(self, content: object) -> None:
        self._end(content, None)

    def fail(self, error: StokerError) -> None:
        self._end(None, error)

    def tell(self, news: m.Response) -> None:
        self._calls[-1].tell(news, droppable=True)

    def reporter(self, model: str) -> ProgressCallback:
        return lambda *step: self._calls[-1].reporter(model)(*step)

    def relay(self, reply: Callable[..., object]) -> Relay:
        """For a generation, whose answer goes to `reply`."""
        head = (self.uuid, self.size, self.first.received)
        return Relay(*head, reply, self.fail, lambda progress: self._calls[-1].report(progress))

    def _end(self, result: object, error: StokerError | None) -> None:
        if not self.ended:
            self.result, self.error = result, error
            for call in self._calls:
                self._answer(call)
            self.ended, self._calls = True, [self.first]
            while self.on_end:
                self.on_end.pop(0)(self)

    def _answer(self, call: Call) -> None:
        if self.error:
            call.fail(self.error)
        else:
            call.reply(self.result)


class Exchanges:
    """One client's running requests, and the latest ended ones that had an effect."""

    def __init__(self) -> None:
        self._running: dict[str, Exchange] = {}
        self._ended: dict[str, tuple[Exchange, int]] = {}
        self._ended_bytes = 0

    def join(self, call: Call, request: m.Request) -> bool:
        """Whether this is a repeat. Other content under an old uuid is a new request."""
        ended, _ = self._ended.get(call.uuid, (None, 0))
        for each in (self._running.get(call.uuid), ended):
            if each and each.request == request and each.encoding is call.encoding:
                each.join(call)
                return True
        return False

    def open(self, call: Call, request: m.Request) -> Exchange:
        self._forget(call.uuid)
        exchange = self._running[call.uuid] = Exchange(call, request)
        exchange.on_end.append(self._on_end)
        return exchange

    def _on_end(self, exchange: Exchange) -> None:
        if self._running.get(exchange.uuid) is not exchange:
            return
        del self._running[exchange.uuid]
        has_run = exchange.error is None or isinstance(exchange.error, PluginError)
        if has_run and isinstance(exchange.request, _HAVE_EFFECTS):
            size = exchange.size + len(exchange.encoding.encode(exchange.result))
            while self._ended and (
                len(self._ended) >= _MOST_KEPT or self._ended_bytes + size > _MOST_KEPT_BYTES
            ):
                self._forget(next(iter(self._ended)))
            self._ended[exchange.uuid] = exchange, size
            self._ended_bytes += size

    def _forget(self, uuid: str) -> None:
        self._ended_bytes -= self._ended.pop(uuid, (None, 0))[1]
