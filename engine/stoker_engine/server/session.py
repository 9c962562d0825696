"""Everything that the worker keeps for one client, for as long as its lease lasts."""

from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from stoker_engine.pool import Wanted
from stoker_engine.server.call import Call
from stoker_engine.server.stream import Stream
from stoker_protocol.errors import AbortedError, StreamNotFoundError
from stoker_protocol.options import CatalogueEntry, LogLevel


class Load(NamedTuple):
    """A `reload` in progress."""

    call: Call
    wanted: Wanted
    scope: anyio.CancelScope

    def abort(self) -> None:
        self.call.fail(AbortedError(f"The load of {self.wanted.name} was interrupted"))
        self.scope.cancel()


@dataclass(eq=False)
class Session:
    cache_scope: str = ""
    calls: set[Call] = field(default_factory=set)
    streams: dict[str, Stream] = field(default_factory=dict)
    open_streams: dict[Stream, Wanted] = field(default_factory=dict)
    latest_stream: str = ""
    loads: list[Load] = field(default_factory=list)
    expected: Wanted | None = None
    catalogue: dict[str, CatalogueEntry] = field(default_factory=dict)
    log_level: LogLevel | None = None
    silent_seconds: float = 0.0
    # One client's flood of long prompts must not take every preparation thread.
    preparing: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))

    def stream(self, stream_id: str | None) -> Stream:
        if stream := self.streams.get(stream_id or self.latest_stream):
            return stream
        which = f"stream {stream_id}" if stream_id else "stream"
        raise StreamNotFoundError(f"This client has no {which} on this worker")

    def interrupt(self, uuid: str | None) -> None:
        for load in self.loads:
            if uuid in (None, load.call.uuid):
                load.abort()
        for stream_id, stream in list(self.streams.items()):
            if uuid in (None, stream_id):
                stream.interrupt()

    def close_stream(self, stream_id: str) -> None:
        if stream := self.streams.pop(stream_id, None):
            stream.on_error(AbortedError("The stream was closed"))

    def stop_loading(self, source: str | None) -> None:
        for load in self.loads:
            if source in (None, load.wanted.source):
                load.abort()
        for stream, wanted in list(self.open_streams.items()):
            if source in (None, wanted.source) and not stream.started:
                stream.interrupt()

    def age(self, seconds: float, lease: float) -> None:
        waiting = any(call.peer.alive for call in self.calls)
        self.silent_seconds = 0.0 if waiting else self.silent_seconds + seconds
        for stream_id, stream in list(self.streams.items()):
            if stream.ended:
                stream.unread_seconds += seconds
                if stream.unread_seconds > lease:
                    del self.streams[stream_id]

    def end(self) -> None:
        self.stop_loading(None)
        for stream_id in list(self.streams):
            self.close_stream(stream_id)
