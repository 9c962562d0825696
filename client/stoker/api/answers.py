"""`client.answers`: the durable answers in the worker's journal."""

from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType
from typing import Any, TypeVar, Unpack

from stoker.api.keywords import AttachKeywords
from stoker.api.streams import AsyncStream, Stream
from stoker.core.arguments import to_plain
from stoker.core.async_support import bridge_callbacks
from stoker.core.call import Call
from stoker.core.call_factory import CallFactory
from stoker.core.durable import DurableCall, describing_body
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.results import DurableAnswer

T = TypeVar("T")


class _AnswersBase:
    """Starts the calls that `Answers` waits for and `AsyncAnswers` awaits."""

    def __init__(self, factory: CallFactory) -> None:
        self._factory = factory

    def _ask(
        self, kind: Callable[..., m.Request], name: str, returns: type[T], timeout: float | None
    ) -> Call[T]:
        params = validate(to_plain({"sessionId": name}), m.AnswerParams)
        return self._factory.ask(partial(kind, params), returns, timeout)

    def _attach(
        self, answer: DurableAnswer, after: int, keywords: Mapping[str, Any]
    ) -> DurableCall:
        body = describing_body(answer.name, chat=answer.chat, choices=answer.choices)
        return self._factory.attach(body, answer.id, after, keywords)

    def _list(self, timeout: float | None) -> Call[list[DurableAnswer]]:
        return self._factory.ask(m.ListAnswers, list[DurableAnswer], timeout)


class Answers(_AnswersBase):
    """`client.answers`: the answers that were requested with `durable=` by this identity."""

    def retrieve(self, name: str, *, timeout: float | None = None) -> DurableAnswer:
        return self._ask(m.GetAnswer, name, DurableAnswer, timeout).wait()

    def attach(self, name: str, after: int = 0, **keywords: Unpack[AttachKeywords]) -> Stream[Any]:
        """Stream an answer's chunks, skipping the first `after`. A paused answer goes on."""
        answer = self.retrieve(name, timeout=keywords.get("timeout"))
        return Stream(self._factory.connection, self._attach(answer, after, keywords))

    def cancel(self, name: str, *, timeout: float | None = None) -> DurableAnswer:
        """End an answer with `finish_reason="abort"`, keeping its text, unless it has ended."""
        return self._ask(m.CancelAnswer, name, DurableAnswer, timeout).wait()

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Stop an answer, and erase it and its request."""
        self._ask(m.DeleteAnswer, name, NoneType, timeout).wait()

    def list(self, *, timeout: float | None = None) -> list[DurableAnswer]:
        """Return the answers, oldest first."""
        return self._list(timeout).wait()


class AsyncAnswers(_AnswersBase):
    """`client.aio.answers`. `Answers` documents each method."""

    async def retrieve(self, name: str, *, timeout: float | None = None) -> DurableAnswer:
        return await self._ask(m.GetAnswer, name, DurableAnswer, timeout).wait_async()

    async def attach(
        self, name: str, after: int = 0, **keywords: Unpack[AttachKeywords]
    ) -> AsyncStream[Any]:
        answer = await self.retrieve(name, timeout=keywords.get("timeout"))
        call = self._attach(answer, after, bridge_callbacks(keywords))
        return AsyncStream(self._factory.connection, call)

    async def cancel(self, name: str, *, timeout: float | None = None) -> DurableAnswer:
        return await self._ask(m.CancelAnswer, name, DurableAnswer, timeout).wait_async()

    async def delete(self, name: str, *, timeout: float | None = None) -> None:
        await self._ask(m.DeleteAnswer, name, NoneType, timeout).wait_async()

    async def list(self, *, timeout: float | None = None) -> list[DurableAnswer]:
        return await self._list(timeout).wait_async()
