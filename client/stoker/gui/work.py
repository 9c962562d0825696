"""What each kind of job does on its chore's thread, where it may block."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stoker.api.client import Client
from stoker.api.keywords import Messages, ModelName
from stoker.api.streams import Stream
from stoker.conversation.faces import Content, Conversation
from stoker.core.cancellation import CancelScope
from stoker.gui.background_task import BackgroundTask
from stoker.gui.batcher import Batcher
from stoker_protocol.chunks import ChunkAccumulator
from stoker_protocol.completions import ChatCompletionChunk
from stoker_protocol.errors import InvalidRequestError


def load(
    client: Client, model: ModelName, options: dict[str, Any], chore: BackgroundTask
) -> object:
    _refuse_reserved(options)
    timeout = options.pop("timeout", None)
    # `client.reload` gives no way to stop one load alone.
    desk = client._desk
    call = desk.reload(model, options, partial(chore.post, "progress"), timeout)
    chore.stops_with(partial(desk.interrupt_generate, call.uuid))
    return call.wait()


def chat(
    client: Client,
    history: Messages | Conversation,
    content: Content | None,
    keywords: dict[str, Any],
    chore: BackgroundTask,
) -> object:
    _refuse_reserved(keywords)
    chore.batcher = Batcher(keywords.pop("batch_tokens"), keywords.pop("batch_seconds"))
    keywords["on_progress"] = partial(chore.post, "progress")
    fold, answer = ChunkAccumulator(), None
    with _open_stream(client, history, content, keywords) as stream:
        chore.stops_with(stream.interrupt)
        chore.makes_way = True
        for chunk in stream:
            chore.post_chunk(chunk)
            answer = fold.add(chunk)
    return answer


def run(
    function: Callable[..., object],
    arguments: tuple[object, ...],
    keywords: dict[str, Any],
    hooks: list[str],
    chore: BackgroundTask,
) -> object:
    scope = CancelScope()

    def stop() -> None:
        chore.abort()  # The job ends now, even if the function is busy outside any client call.
        scope.cancel()

    chore.stops_with(stop)
    callbacks = {name: partial(chore.post, name) for name in hooks}
    return scope.run(lambda: function(*arguments, **keywords, **callbacks))


def _open_stream(
    client: Client,
    history: Messages | Conversation,
    content: Content | None,
    keywords: dict[str, Any],
) -> Stream[ChatCompletionChunk]:
    if not isinstance(history, Conversation):
        if content is not None:
            message = "`content` needs a conversation. With plain messages, make it the last one."
            raise InvalidRequestError(message, param="content")
        return client.chat.completions.create(messages=history, stream=True, **keywords)
    if content is None and "tool_results" not in keywords:
        return history.regenerate(stream=True, **keywords)
    return history.stream(content, **keywords)


def _refuse_reserved(keywords: dict[str, Any]) -> None:
    for name in ("on_token", "on_progress", "stream"):
        if name in keywords:
            message = f"A job sets `{name}` itself, and reports through its signals"
            raise InvalidRequestError(message, param=name)
