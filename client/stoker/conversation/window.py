"""Chooses how far the window slides when the context fills."""

import msgspec

from stoker.conversation.history import History
from stoker_protocol.requests import ChatCompletionRequest, Message, TextPart

_BYTES_AROUND_A_MESSAGE = 16
_BYTES_FOR_AN_IMAGE = 1000  # The length of its URL says nothing of its tokens.


def slid(history: History, body: ChatCompletionRequest, prompt_tokens: int, limit: int) -> History:
    """Drop the oldest turns if the prompt leaves too little room for the answer.

    Only the whole prompt's tokens are known, so a turn's share is judged by its size. The worker
    counts the shorter prompt, and if that is still too long, the window slides again.
    """
    wanted = body.max_completion_tokens or body.max_tokens or limit // 4
    budget = limit - min(wanted, limit // 2)
    starts = [at for at in history.turn_starts if at > history.window_start]
    if prompt_tokens <= budget or not starts:
        return history

    sizes = dict(zip(history.window, map(_size, body.messages), strict=True))
    tools = len(msgspec.msgpack.encode(body.tools))
    capacity = (sum(sizes.values()) + tools) * budget / prompt_tokens - tools
    shortest = history.starting_at(starts[-1])
    needed = shortest.window.keys()
    # Every slide costs the prefix cache, so half of the room for earlier turns is left free.
    room = (capacity - sum(sizes[at] for at in needed)) / 2
    earlier = [at for at in sizes if at not in needed]
    for at in reversed(earlier):
        if (room := room - sizes[at]) < 0 or at == earlier[0]:
            return history.starting_at(next(start for start in starts if start > at))
    return history


def _size(message: Message) -> int:
    parts = message.content if isinstance(message.content, list) else []
    images = sum(not isinstance(each, TextPart) for each in parts)
    texts = [each.text for each in parts if isinstance(each, TextPart)]
    texts += [message.content] if isinstance(message.content, str) else []
    texts += [call.function.name + call.function.arguments for call in message.tool_calls]
    return _BYTES_AROUND_A_MESSAGE + len("".join(texts).encode()) + images * _BYTES_FOR_AN_IMAGE
