"""The call that suspends the worker, and holds the suspension for as long as this client lives."""

from stoker.core.call import Call, CallConnection, new_id
from stoker_protocol import messages as m


class SuspendCall(Call[None]):
    """Has its result once the device is free, and then stays open until the suspension ends.

    Like any open request, `holdSuspension` is sent again after a lost connection. That renews a
    suspension that lapsed while this process was frozen or cut off.
    """

    def __init__(
        self, connection: CallConnection, params: m.SuspendParams, timeout: float | None
    ) -> None:
        super().__init__(connection, timeout)
        self._params = params
        self._holding = False

    def next_request(self) -> m.Request:
        return (m.HoldSuspension if self._holding else m.SuspendWorker)(self._params, uuid=new_id())

    def on_return(self, content: object) -> None:
        if self._holding:
            return self.end()
        self._holding = True
        # Send this before waking the caller, whose next call may hold the GIL for a long time.
        self._connection.send_next(self)
        self.results.put(None)

    def tick(self, seconds: float) -> None:
        if not self._holding:
            super().tick(seconds)
