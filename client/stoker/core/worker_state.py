"""The worker's state as one client sees it, which follows from its connection and open calls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from stoker.core.call import Call
from stoker.core.generation import GenerationCall
from stoker.core.transport import Transport
from stoker.core.unary import ModelCall, ReloadCall
from stoker_protocol.results import describe_suspensions


@dataclass(frozen=True)
class WorkerState:
    """What the worker is doing for this client. `text` says it in words, for a status bar."""

    name: Literal["starting", "loading", "ready", "restarting", "suspended", "stopped"]
    text: str


@dataclass(eq=False)
class StateSubscription:
    """An `on_state` callback, and the state that it was last given."""

    callback: Callable[[WorkerState], object]
    state: WorkerState | None = None


def current_state(
    transport: Transport, calls: Collection[Call[Any]], *, was_online: bool
) -> WorkerState:
    if transport.suspensions:
        return WorkerState("suspended", describe_suspensions(transport.suspensions))
    if not transport.online:
        if was_online:
            return WorkerState("restarting", "The worker is restarting")
        return WorkerState("starting", "The worker is starting")
    if models := dict.fromkeys(name for call in calls for name in _models_awaited_by(call)):
        return WorkerState("loading", f"Loading {', '.join(models)}")
    return WorkerState("ready", "Ready")


def _models_awaited_by(call: Call[Any]) -> list[str]:
    """A `pull` reports the same stages as a load, but no answer waits for it."""
    if isinstance(call, ReloadCall):
        names: list[str] = call.params.names
        return names
    progress = call.progress if isinstance(call, GenerationCall | ModelCall) else None
    is_loading = progress and progress.stage in ("download", "import", "load")
    return [progress.model_id] if progress and is_loading else []
