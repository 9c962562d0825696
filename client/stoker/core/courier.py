"""Runs an app's callbacks in order, on a thread where they can block and harm no one else."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ParamSpec

from stoker.core.cancellation import scope_context
from stoker.core.logs import log
from stoker.core.mailbox import ClosedError, Mailbox

P = ParamSpec("P")


class CallbackThread:
    def __init__(self, on_room: Callable[[], object] = lambda: None) -> None:
        self.errands: Mailbox[Callable[[], object]] = Mailbox(on_room)
        # A callback's own client calls belong to the cancel scope of the call that it serves.
        run = partial(scope_context().run, self._run)
        threading.Thread(target=run, name="stoker-callbacks", daemon=True).start()

    def send(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self.errands.put(partial(callback, *args, **kwargs))

    def _run(self) -> None:
        with suppress(ClosedError):
            while True:
                errand = self.errands.get()
                try:
                    errand()
                except BaseException:  # Even `sys.exit()` in a callback must not strand its call.
                    log.exception("A callback raised. Its call carries on.")
