"""The call behind a durable answer, which the worker's journal holds in the client's place.

It has the request journaled, and then reads the answer. After a lost connection it only attaches
again, with the number of chunks received so far.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from stoker.core.call import CallConnection, ControlCall
from stoker.core.channels import Channel, ChannelClosedError
from stoker.core.generation import GenerationCall
from stoker_protocol import messages as m
from stoker_protocol.errors import StokerError
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import DurableAnswer


class DurableCall(GenerationCall):
    """A reader of a durable answer. Only `interrupt` ends the answer itself."""

    def __init__(
        self,
        connection: CallConnection,
        body: Body,
        *,
        answer_id: str | None = None,
        after: int = 0,
        namespace: str = "",
        metadata: str | None = None,
        **options: Any,
    ) -> None:
        """With `answer_id` the answer is already journaled, and `body` need only describe it."""
        super().__init__(connection, body, **options)
        self.answer_id = answer_id
        self._namespace, self._metadata = namespace, metadata
        self._resume_state.chunk_count, self._resume_state.corrects_usage = after, False
        self._journaled: Channel[None] = Channel()
        """Closed once the answer is in the journal, or with the error that kept it out."""
        self._request_sent, self._cancel_requested = answer_id is not None, False
        if answer_id:
            self._journaled.close()

    def wait_until_journaled(self) -> None:
        with self._cancelled_if_left():
            self._journaled.get()

    async def wait_until_journaled_async(self) -> None:
        with self._cancelled_if_left():
            await self._journaled.aget()

    def reject(self, error: StokerError) -> None:
        super().reject(error)
        self._journaled.close(error)

    @contextmanager
    def _cancelled_if_left(self) -> Iterator[None]:
        try:
            with suppress(ChannelClosedError):
                yield
        except BaseException:
            self.cancel()
            raise

    # The methods below run on the I/O thread.

    def next_request(self) -> m.Request:
        if self._stream_open:
            return super().next_request()
        if self.answer_id:
            self._needs_close = True
            attach = self._naming(m.AttachParams, after=self._resume_state.chunk_count)
            return m.AttachInit(attach, uuid=self.uuid, client_id=self.client_id)
        self._request_sent = True
        init = self._init_request()
        init.content.namespace, init.content.metadata = self._namespace, self._metadata
        init.content.detach = True
        return init

    def on_return(self, content: object) -> None:
        if self.answer_id:
            return super().on_return(content)
        self.answer_id = msgspec.convert(content, DurableAnswer).id
        self.accepted = True
        self._journaled.close()
        if self._cancel_requested:
            self._cancel_answer()

    def on_reconnect(self, *, new_worker: bool, stopped: bool) -> None:
        """The journal counts the answer's crashes, so this call counts none."""

    def interrupt(self) -> None:
        """The last chunks come from the journal too, so that every reader gets the same ones."""
        if self.ended or self._cancel_requested:
            return
        self._cancel_requested = True
        if self.answer_id:
            self._cancel_answer()
        elif not self._request_sent:
            self._abort()

    def suspend(self) -> None:
        if self.answer_id:
            super().suspend()

    def end(self, error: StokerError | None = None) -> None:
        super().end(error)
        self._journaled.close(error)

    def _cancel_answer(self) -> None:
        request = partial(m.CancelAnswer, self._naming(m.AnswerParams), client_id=self.client_id)
        self._connection.start(ControlCall(self._connection, request, DurableAnswer))

    def _discard_stream(self) -> None:
        """Free the name for the changed request."""
        super()._discard_stream()
        if self.answer_id:
            delete = partial(m.DeleteAnswer, self._naming(m.AnswerParams))
            self._close_call, self.answer_id = self._send_control(delete), None

    def _naming(self, kind: Callable[..., Any], **fields: object) -> Any:
        return kind(self._body.durable, self.answer_id, namespace=self._namespace, **fields)


def describing_body(name: str, *, chat: bool = True, choices: int = 1) -> Body:
    """Return a request with all that `DurableCall` needs to stream a journaled answer."""
    body: Body = ChatCompletionRequest(messages=[]) if chat else CompletionRequest(prompt="")
    body.durable, body.n, body.stream = name, choices, True
    return body
