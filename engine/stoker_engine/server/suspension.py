"""Suspension: the worker gives up its device for another program, and requests wait meanwhile.

Only the end of a process frees all that a GPU driver holds for it, whatever is loading or computing
at the time. So a worker records the suspension in a file and exits. The next worker finds that
file, and stays off the device until the last suspension has ended. Answers then resume by replay.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from stoker_engine.backend import devices
from stoker_engine.runtime.logs import log
from stoker_engine.server.request import PendingRequest
from stoker_protocol import messages as m
from stoker_protocol.errors import InternalError, OverloadedError
from stoker_protocol.files import write_private
from stoker_protocol.results import Progress, Suspension, describe_suspensions

_VERSION = 1
_MAX_SUSPENSIONS = 64
# How long a held suspension outlasts its client's connection, so that the client can reconnect.
# After a restart, the client must first notice the new worker.
_GRACE_SECONDS, _GRACE_SECONDS_AFTER_RESTART = 1.0, 5.0


class _SuspensionFile(msgspec.Struct):
    """What the next worker must know."""

    version: int
    suspensions: list[Suspension]
    gpus: list[devices.GpuDevice]
    """The GPUs before any model was loaded, which a suspended worker cannot query."""


@dataclass
class _Entry:
    """One suspension, and the request that holds it."""

    suspension: Suspension
    grace_seconds: float
    holder: PendingRequest | None = None

    @property
    def has_holder(self) -> bool:
        holder = self.holder
        return bool(holder and not holder.answered and any(each.alive for each in holder.peers))


class Suspensions:
    """The suspensions in effect. Create this before anything else queries a GPU."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, _Entry] = {}
        self._resumed = asyncio.Event()
        self.must_exit = asyncio.Event()
        """Set when this process, which has used the device, is suspended."""
        if (saved := _read(path)) and saved.suspensions:
            self._gpus = saved.gpus
            for each in saved.suspensions:
                self._entries[each.id] = _Entry(each, _GRACE_SECONDS_AFTER_RESTART)
            devices.use_recorded_gpus(saved.gpus)
            log.warning("%s. `stoker resume` ends that.", describe_suspensions(self.active))
        else:
            self._gpus = [replace(gpu, address=0) for gpu in devices.find_gpus()]
            self._resumed.set()

    @property
    def active(self) -> list[Suspension]:
        return [entry.suspension for entry in self._entries.values()]

    @property
    def device_is_free(self) -> bool:
        return bool(self._entries) and not self.must_exit.is_set()

    def begin(self, params: m.SuspendParams, holder: PendingRequest | None = None) -> None:
        """Begin a suspension, unless it is in effect. `holder` is answered when it ends."""
        if (entry := self._entries.get(params.suspension_id)) is None:
            entry = self._add(params)
        entry.grace_seconds = _GRACE_SECONDS
        if holder:
            if entry.holder:
                entry.holder.reply(None)
            entry.holder = holder

    def end(self, suspension_id: str | None) -> list[Suspension]:
        """End one suspension or, with None, all of them. Return those that were in effect."""
        ended = [each for each in self.active if suspension_id in (None, each.id)]
        if ended:
            self._save([each for each in self.active if each not in ended])
            self._remove(ended)
        return ended

    async def wait_until_resumed(self) -> None:
        await self._resumed.wait()

    def notify(self, requests: list[PendingRequest]) -> None:
        """Tell the requests that need a model why they wait, which also renews their timeouts."""
        text, now = describe_suspensions(self.active), time.monotonic()
        for request in requests:
            params = getattr(request.message, "content", None)
            if isinstance(params, m.ModelParams | m.ReloadParams | m.StreamParams | m.AttachParams):
                model = name if isinstance(name := getattr(params, "model_id", ""), str) else ""
                progress = Progress(0, now - request.received, text, "queue", model, suspended=True)
                request.notify(m.InitProgressCallback(request.uuid, progress), droppable=True)

    def tick(self, seconds: float) -> None:
        """End the held suspensions whose clients have gone."""
        for entry in [each for each in self._entries.values() if each.suspension.held]:
            left = _GRACE_SECONDS if entry.has_holder else entry.grace_seconds - seconds
            entry.grace_seconds = left
            if left <= 0:
                log.info("The client that held the suspension %s has gone", entry.suspension.id)
                try:
                    self.end(entry.suspension.id)
                except InternalError as error:  # The next worker would end it in the same way.
                    log.warning("%s", error)
                    self._remove([entry.suspension])

    def _add(self, params: m.SuspendParams) -> _Entry:
        if len(self._entries) >= _MAX_SUSPENSIONS:
            message = f"The limit of {_MAX_SUSPENSIONS} suspensions is reached"
            raise OverloadedError(message, limit=_MAX_SUSPENSIONS)
        suspension = Suspension(params.suspension_id, params.reason, int(time.time()), params.held)
        self._save([*self.active, suspension])
        if not self._entries:
            self._resumed.clear()
            self.must_exit.set()
        entry = self._entries[suspension.id] = _Entry(suspension, _GRACE_SECONDS)
        return entry

    def _remove(self, ended: list[Suspension]) -> None:
        for suspension in ended:
            if holder := self._entries.pop(suspension.id).holder:
                holder.reply(None)
        if not self._entries:
            log.info("The worker has resumed")
            devices.use_recorded_gpus(None)
            self._resumed.set()

    def _save(self, suspensions: list[Suspension]) -> None:
        try:
            if suspensions:
                saved = _SuspensionFile(_VERSION, suspensions, self._gpus)
                write_private(self._path, [msgspec.json.encode(saved)])
            else:
                self._path.unlink(missing_ok=True)
        except OSError as cause:
            raise InternalError(f"Cannot write to {self._path}: {cause.strerror}") from None


def _read(path: Path) -> _SuspensionFile | None:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_SuspensionFile)
        if saved.version == _VERSION:
            return saved
        problem = f"it has version {saved.version}"
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as cause:
        problem = str(cause)
    log.warning("The worker is not suspended, because %s cannot be read: %s", path, problem)
    with suppress(OSError):
        path.unlink()
    return None
