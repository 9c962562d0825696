"""The `reload` call."""

from functools import partial
from types import NoneType

import msgspec

from stoker.core.call import Line, OnProgress, Question, Work
from stoker.core.wishes import Wishes
from stoker_protocol.errors import StokerError
from stoker_protocol.messages import InterruptGenerate, OptionalStreamParams, Reload, ReloadParams
from stoker_protocol.results import ModelInfo


class Load(Work[ModelInfo]):
    def __init__(
        self,
        line: Line,
        params: ReloadParams,
        wishes: Wishes | None,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        """With `wishes`, the model becomes the client's default once it has loaded."""
        super().__init__(line, timeout, on_progress)
        self.params = params
        self._wishes = wishes
        self._sent = False

    def next_request(self) -> Reload:
        self._sent = True
        params = msgspec.structs.replace(self.params, crashes=self.crashes)
        return Reload(params, uuid=self.uuid)

    def on_return(self, content: object) -> None:
        info = msgspec.convert(content, ModelInfo)
        self._sent = False
        if self._wishes:
            self._wishes.note_loaded(self.params)
        self._deliver(self.mailbox.put, info)
        self.end()

    def end(self, error: StokerError | None = None) -> None:
        super().end(error)
        if self._sent:
            self._sent = False
            stop = partial(InterruptGenerate, OptionalStreamParams(self.uuid))
            self._line.start(Question(self._line, stop, NoneType))
