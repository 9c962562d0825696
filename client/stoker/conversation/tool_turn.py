"""A turn that runs Python functions: a `Turn` for each round, and the model's calls between them.

The functions run on the thread or task that reads the answer, as they do in `act`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from stoker.conversation.history import History
from stoker.conversation.turn import Turn
from stoker.core.call import CallConnection, InterruptWatch, LocalCall
from stoker.core.cancellation import join_scope
from stoker.core.channels import ChannelClosedError
from stoker.structured.tools import ToolInvocation, Toolset
from stoker.structured.typed_output import AnswerParser
from stoker_protocol.errors import AbortedError, InvalidRequestError, StokerError

StartRound = Callable[[History, int], Turn]
"""Starts to answer a history that ends with tool results, after that many rounds of calls."""


class ToolTurn(InterruptWatch):
    """Stands in for a `Turn` towards the conversation, the stream and `interrupt_generate`."""

    parser: AnswerParser[Any] | None = None
    on_token = None
    """Only a reader can run the tools, so the turn ends if the app drops its stream."""

    def __init__(
        self, connection: CallConnection, first: Turn, tools: Toolset, start_round: StartRound
    ) -> None:
        super().__init__(connection)
        self.uuid = first.uuid
        self._round, self._rounds = first, 0
        self._tools, self._start_round = tools, start_round
        self._invocations: list[ToolInvocation] = []
        self._ended_history: History | None = None
        self._suspended = False
        self._reader = threading.Lock()

    @property
    def final_history(self) -> History | None:
        latest = self._round
        if self._ended_history or not latest.final_history or latest.tool_calls:
            return self._ended_history
        return self.current_history()

    def wait(self) -> Any:
        join_scope(self)
        try:
            while (answer := self._round.wait()) and self._round.tool_calls:
                self._run_tools()
            return self.finish(answer)
        finally:
            self.cancel()

    async def wait_async(self) -> Any:
        join_scope(self)
        try:
            while (answer := await self._round.wait_async()) and self._round.tool_calls:
                await self._run_tools_async()
            return self.finish(answer)
        finally:
            self.cancel()

    def read(self) -> Any:
        with self._sole_reader():
            while True:
                with self._unless_calls_follow():
                    return self._round.read()
                self._run_tools()

    async def read_async(self) -> Any:
        with self._sole_reader():
            while True:
                with self._unless_calls_follow():
                    return await self._round.read_async()
                await self._run_tools_async()

    def close(self) -> None:
        self.cancel()  # This comes first, or a reader could see the round end and run its calls.
        self._round.close()

    @contextmanager
    def _sole_reader(self) -> Iterator[None]:
        if not self._reader.acquire(blocking=False):
            raise InvalidRequestError("A stream that runs tools takes one reader at a time")
        try:
            yield
        finally:
            self._reader.release()

    @contextmanager
    def _unless_calls_follow(self) -> Iterator[None]:
        """Let the end of a round end the turn, unless the round has calls to run."""
        try:
            yield
        except (ChannelClosedError, StokerError) as ending:
            if isinstance(ending, StokerError) or not self._round.tool_calls:
                self.cancel()
                raise

    def _run_tools(self) -> None:
        with self._then_next_round():
            for invocation in self._pending_invocations():
                invocation.run()

    async def _run_tools_async(self) -> None:
        with self._then_next_round():
            for invocation in self._pending_invocations():
                await invocation.run_async()

    def _pending_invocations(self) -> Iterator[ToolInvocation]:
        for call in self._round.tool_calls:
            if self.was_interrupted():
                return
            self._invocations.append(invocation := self._tools.invocation(call, self))
            yield invocation

    @contextmanager
    def _then_next_round(self) -> Iterator[None]:
        try:
            yield
            if self.was_interrupted() and self.ended:
                self.results.get()  # This raises whatever ended the turn.
            # After an interrupt, the round is not sent. It only gives the reader its "abort".
            start = partial(self._start_round, self._with_results(), self._rounds + 1)
            switch = LocalCall(self._connection, partial(self._switch_to, self.start(start)))
            self._connection.submit(switch)
            switch.results.get()
        except BaseException:
            self.cancel(AbortedError("The turn was stopped while it ran its tools"))
            raise

    def _with_results(self) -> History:
        """Return the history without the calls that did not run, since each needs a result."""
        history = self._round.current_history()
        results = [each.message for each in self._invocations if each.result is not None]
        answer = dict(history.messages[-1])
        calls = answer.pop("tool_calls", [])[: len(results)]
        answer |= {"tool_calls": calls} if calls else {"content": answer["content"] or ""}
        return history.with_last(answer).with_appended(*results)

    # The methods below run on the I/O thread.

    def current_history(self) -> History:
        if self._ended_history:
            return self._ended_history
        return (
            self._with_results().with_answer()
            if self._round.has_token
            else self._round.current_history()
        )

    def finish_if_abandoned(self) -> History | None:
        if self._interrupted or self._suspended:
            self.interrupt()
            self._round.finish_if_abandoned()
            self._ended_history = self.current_history()
        return self.final_history

    def send_deferred(self, *, interrupted: bool) -> None:
        self._round.send_deferred(interrupted=interrupted)
        super().send_deferred(interrupted=interrupted)

    def interrupt(self) -> None:
        super().interrupt()
        self._round.interrupt()

    def suspend(self) -> None:
        self._suspended = True
        self._round.suspend()

    def resume(self) -> None:
        self._suspended = False
        self._round.resume()

    def end(self, error: StokerError | None = None) -> None:
        if not self.ended:
            self._round.abandon(error)
            self._ended_history = self.current_history()
        super().end(error)

    def _switch_to(self, following: Turn) -> None:
        if self.stopped.done():
            self._ended_history = self.current_history()
            following.interrupt()
        self._round, self._invocations = following, []
        self._rounds += 1
