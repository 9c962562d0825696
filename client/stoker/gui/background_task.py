"""One call on a thread of its own, and the events that it leaves for the UI thread.

A chore holds no widget and no slot. If it did, its thread might be the one to destroy them.
"""

import threading
from collections import deque
from collections.abc import Callable

from stoker.gui.batcher import Batcher, Event
from stoker_protocol.completions import ChatCompletionChunk
from stoker_protocol.errors import AbortedError

ENDINGS = ("finished", "failed")


class BackgroundTask:
    def __init__(self, work: Callable[["BackgroundTask"], object]) -> None:
        self.batcher = Batcher()
        self.launched = False
        self.makes_way = False
        """Whether the next in line may be launched."""
        self._work = work
        self._news: deque[Event | ChatCompletionChunk] = deque()
        self._ready: deque[Event] = deque()
        self._stopped = False
        self._interrupt: Callable[[], object] = lambda: None

    # These run on the UI thread.

    def launch(self) -> None:
        self.launched = True
        threading.Thread(target=self._run, name="stoker-gui", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        if self.launched:
            self._interrupt()
        else:
            self.abort()

    def take(self, now: float) -> Event | None:
        while self._news and not self._ready:
            news = self._news.popleft()
            if isinstance(news, Event):
                self._ready += self.batcher.flush(now) if news.signal in ENDINGS else ()
                self._ready.append(news)
            else:
                self.batcher.add(news)
                self._ready += self.batcher.flush(now) if self.batcher.full else ()
        if not self._ready and self.batcher.is_due(now):
            self._ready += self.batcher.flush(now)
        return self._ready.popleft() if self._ready else None

    # Any thread may call these.

    def post(self, signal: str, *arguments: object) -> None:
        self._news.append(Event(signal, arguments))

    def post_chunk(self, chunk: ChatCompletionChunk) -> None:
        self._news.append(chunk)

    def abort(self) -> None:
        self._end("failed", AbortedError("The call was stopped"))

    def stops_with(self, interrupt: Callable[[], object]) -> None:
        """Each side writes before it reads, so a `stop` at this moment is repeated, not lost."""
        self._interrupt = interrupt
        if self._stopped:
            interrupt()

    def _run(self) -> None:
        try:
            self._end("finished", self._work(self))
        except BaseException as error:  # Even `sys.exit()` must not leave a job without an end.
            self._end("failed", error)

    def _end(self, signal: str, outcome: object) -> None:
        self.makes_way = True
        self.post(signal, outcome)
