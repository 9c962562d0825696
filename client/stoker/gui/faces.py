"""The calls of a bridge and of a job, which each toolkit completes with its signals and timer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

from stoker.api.keywords import ConversationKeywords, Messages, ModelName, ReloadKeywords
from stoker.conversation.faces import Content, Conversation
from stoker.core.logs import log
from stoker.gui import work
from stoker.gui.background_task import ENDINGS, BackgroundTask
from stoker.gui.batcher import Event
from stoker.gui.relay import Relay
from stoker_protocol.errors import AbortedError

Hooks = Mapping[str, Callable[..., object]]


class LoadKeywords(ReloadKeywords, total=False):
    timeout: float | None


class ChatKeywords(ConversationKeywords, total=False):
    tool_results: Mapping[str, object] | None


class JobFace:
    _chore: BackgroundTask

    def stop(self) -> None:
        """An answer that has begun finishes with "abort". Other work fails with `AbortedError`."""
        self._chore.stop()

    def _hear(self, hooks: Hooks, event: Event) -> None:
        signal, arguments = event
        if signal == "failed" and not self._failure_is_heard():
            (error,) = arguments
            if isinstance(error, Exception) and not isinstance(error, AbortedError):
                log.error("A job failed, and nothing is connected to `failed`", exc_info=error)
        if signal in ENDINGS:
            self._end(event)
        elif signal in hooks:
            hooks[signal](*arguments)
        else:
            emit(self, event)

    def _failure_is_heard(self) -> bool:
        raise NotImplementedError

    def _end(self, event: Event) -> None:
        emit(self, event)


J = TypeVar("J", bound=JobFace)


class BridgeFace(Generic[J]):
    _relay: Relay

    def load(self, model: ModelName, **options: Unpack[LoadKeywords]) -> J:
        """`client.reload`. Later loads and chats wait for it. It finishes with a `ModelInfo`."""
        task = partial(work.load, self._relay.client, model, {**options})
        return self._start(task, {}, in_line=True)

    def chat(
        self,
        messages: Messages | Conversation,
        content: Content | None = None,
        *,
        batch_tokens: int | None = None,
        batch_seconds: float | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> J:
        """Stream an answer, and finish with its `ChatCompletion`.

        A conversation is sent `content`, or with none it answers its last question again.
        """
        given = {**keywords, "batch_tokens": batch_tokens, "batch_seconds": batch_seconds}
        asked = (self._relay.client, _snapshot(messages), _snapshot(content), given)
        return self._start(partial(work.chat, *asked), {}, in_line=True)

    def run(self, function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> J:
        """Call any function on another thread. Its `on_...` callbacks run on the UI thread.

        Stopping the job cancels the function's open client calls, and its later ones raise
        `AbortedError`.
        """
        hooks = {k: v for k, v in keywords.items() if k.startswith("on_") and callable(v)}
        rest = {k: v for k, v in keywords.items() if k not in hooks}
        task = partial(work.run, function, arguments, rest, [*hooks])
        return self._start(task, hooks, in_line=False)

    def _start(self, task: Callable[[BackgroundTask], object], hooks: Hooks, *, in_line: bool) -> J:
        job = self._new_job()
        job._chore = BackgroundTask(task)
        self._relay.start(job._chore, partial(job._hear, hooks), in_line=in_line)
        return job

    def _new_job(self) -> J:
        raise NotImplementedError


def emit(source: object, event: Event) -> None:
    getattr(source, event.signal).emit(*event.arguments)


def _snapshot(items: Any) -> Any:
    """Another thread reads these later, when the app may have added to them."""
    if not isinstance(items, list):
        return items
    return [dict(each) if isinstance(each, dict) else each for each in items]
