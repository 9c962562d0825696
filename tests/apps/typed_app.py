"""The types that an app sees. `make lint` checks this file, and nothing runs it.

Each `type: ignore` marks a mistake that must be caught, since mypy reports one that is unused.
"""

from dataclasses import dataclass
from typing import assert_type

import stoker
import stoker.qt
import stoker.tk
from stoker import AsyncStream, ChatCompletion, ChatCompletionChunk, Partial, Stream


@dataclass
class City:
    name: str


def blocking(client: stoker.Client, chat: stoker.Conversation) -> None:
    embed, parse = client.embeddings.create, client.chat.completions.parse
    assert_type(embed(input="a").data[0].embedding, list[float])
    assert_type(embed(input="a", encoding_format="base64").data[0].embedding, str)
    assert_type(parse(messages=[], response_format=City), City)
    assert_type(parse(messages=[], response_format=City, stream=True), Stream[Partial[City]])
    assert_type(chat.send("a", tools=[len], approve=lambda name, _: name == "len"), ChatCompletion)
    assert_type(chat.send("a", response_format={"type": "json_object"}), ChatCompletion)
    assert_type(chat.send("a", response_format=City), City)
    assert_type(chat.stream("a"), Stream[ChatCompletionChunk])
    assert_type(next(chat.stream("a", response_format=list[City])).value, list[City] | None)
    assert_type(chat.regenerate(stream=True, response_format=City), Stream[Partial[City]])
    chat.send("a", excerpt="b")  # type: ignore[call-overload]


async def awaited(client: stoker.AsyncClient, chat: stoker.AsyncConversation) -> None:
    assert_type((await client.embeddings.create(input="a")).data[0].embedding, list[float])
    assert_type(await chat.send("a", response_format=City), City)
    assert_type(await chat.stream("a", response_format=City), AsyncStream[Partial[City]])


def qt(bridge: stoker.qt.Bridge, client: stoker.Client, chat: stoker.Conversation) -> None:
    assert_type(bridge.load("a"), stoker.qt.Job[stoker.ModelInfo])
    assert_type(bridge.pull("a"), stoker.qt.Job[stoker.StoredModel])
    assert_type(bridge.chat(chat, "a"), stoker.qt.Job[ChatCompletion])
    assert_type(bridge.run(client.tokenize, "a"), stoker.qt.Job[list[int]])
    job = bridge.chat(chat, "a", response_format=City)
    job.finished.connect(lambda city: assert_type(city, City))
    job.partial.connect(lambda city: assert_type(city, Partial[City]))
    job.finished.connect(client.detokenize)  # type: ignore[arg-type]
    bridge.run(client.tokenize, 7)  # type: ignore[arg-type]
    bridge.run(client.models.retrieve)  # type: ignore[call-arg]


def tk(bridge: stoker.tk.Bridge, client: stoker.Client, chat: stoker.Conversation) -> None:
    assert_type(bridge.chat(chat, "a", response_format=City), stoker.tk.Job[City])
    bridge.run(client.status).finished.connect(lambda status: assert_type(status, stoker.Status))
    bridge.run(client.status, verbose=True)  # type: ignore[call-arg]
