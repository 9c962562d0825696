"""`stoker ps`, `cancel` and `unload`: what the running worker is doing, and stopping it."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import msgspec
from typer import Argument, Option

import stoker
from stoker.cli import clients, terminal
from stoker.config import paths
from stoker_protocol import messages as m
from stoker_protocol.model_names import canonical_name
from stoker_protocol.results import OpenRequest

_FIRST_INTERVAL, _INTERVAL = 0.5, 1.0
_SHORT_ID = 8


class _Snapshot(msgspec.Struct):
    status: stoker.Status
    tokens_per_second: float
    requests: list[OpenRequest] | None
    """None for a remote client, which may not see them."""


def ps(
    watch: Annotated[bool, Option("--watch", "-w", help="Keep it live, until Ctrl-C.")] = False,
    as_json: terminal.Json = False,
) -> None:
    """Show the running worker's models, load and open requests."""
    with clients.required() as client:
        if watch and not as_json and terminal.is_screen(sys.stdout):
            return _redraw(_snapshots(client))
        for snapshot in _snapshots(client):
            if as_json:
                terminal.say_json(_document(snapshot))
            else:
                terminal.say(_page(snapshot) + ("\n" if watch else ""))
            if not watch:
                return


def cancel(
    ids: Annotated[list[str], Argument(help="From `stoker ps`. A unique start will do.")],
) -> None:
    """Stop open requests, whichever client made them."""
    with clients.required() as client:
        for given in ids:
            ended = clients.ask(
                client, partial(m.CancelRequest, m.CancelParams(given)), OpenRequest
            )
            terminal.say(f"Cancelled {ended.id} after {terminal.duration(ended.age_seconds)}")


def unload(models: clients.Models) -> None:
    """Free models' memory, whichever clients hold them."""
    with clients.required() as client:
        listed = {each.model_id for each in client.status().models}
        for name in models:
            which = m.StoreParams(name if name in listed else paths.locate_model(name))
            if users := clients.ask(client, partial(m.EvictModel, which), int):
                requests = terminal.counted(users, "open request")
                terminal.say(f"{name} will be unloaded after {requests}")
            else:
                terminal.say(f"Unloaded {name}")


def _snapshots(client: stoker.Client) -> Iterator[_Snapshot]:
    """A speed takes two readings, so the first snapshot of a busy worker comes after a pause."""
    before, then = client.status(), time.monotonic()
    time.sleep(_FIRST_INTERVAL if before.streams else 0)
    while True:
        status, now = client.status(), time.monotonic()
        tokens = status.counters.completion_tokens
        if status.worker_id == before.worker_id:
            tokens -= before.counters.completion_tokens
        try:
            requests = clients.ask(client, m.ListRequests, list[OpenRequest])
        except stoker.AccessDeniedError:
            requests = None
        status.clients -= 1  # This command is one.
        yield _Snapshot(status, tokens / (now - then) if tokens else 0.0, requests)
        before, then = status, now
        time.sleep(_INTERVAL)


def _redraw(snapshots: Iterator[_Snapshot]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, screen=True) as live:
        for snapshot in snapshots:
            live.update(Text(_page(snapshot), no_wrap=True, overflow="ellipsis"), refresh=True)


def _document(snapshot: _Snapshot) -> object:
    more = {"tokensPerSecond": snapshot.tokens_per_second, "requests": snapshot.requests}
    return msgspec.to_builtins(snapshot.status) | more


def _page(snapshot: _Snapshot) -> str:
    status, queue = snapshot.status, snapshot.status.queue
    used = sum(each.memory_bytes for each in status.models)
    summary: list[tuple[object, ...]] = [
        ("worker", f"pid {status.pid}, on {status.device}"),
        ("memory", f"{terminal.size(used)} of {terminal.size(status.memory_budget)}"),
        ("clients", status.clients),
        ("queue", f"{queue.running} running, {queue.waiting} waiting, {queue.paused} paused"),
        ("speed", f"{snapshot.tokens_per_second:.1f} tokens/s"),
    ]
    tables = [summary, _models(status.models), _requests(snapshot.requests or [])]
    return "\n\n".join(terminal.columns(rows) for rows in tables if len(rows) > 1)


def _models(models: list[stoker.ModelInfo]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = [("MODEL", "DEVICE", "MEMORY", "CONTEXT")]
    for each in models:
        device = f"{each.device}, {each.gpu_layers} layers" if each.gpu_layers else each.device
        rows.append((_title(each), device, terminal.size(each.memory_bytes), each.context_size))
    return rows


def _title(model: stoker.ModelInfo) -> str:
    """The id that `stoker ls` gives it, after any catalogue id that it was loaded by."""
    stored = model.stored_id or model.model_id
    if f"{canonical_name(stored)}:".startswith(f"{canonical_name(model.model_id)}:"):
        return stored
    return f"{model.model_id} ({stored})"


def _requests(requests: list[OpenRequest]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = [("REQUEST", "KIND", "AGE", "TOKENS", "MODEL")]
    for each in requests:
        short = each.id[:_SHORT_ID]
        unique = sum(other.id.startswith(short) for other in requests) == 1
        kind = each.kind.removesuffix("StreamInit").removesuffix("NonStreaming")
        age = terminal.duration(each.age_seconds)
        rows.append(
            (short if unique else each.full_id, kind, age, each.tokens, each.model_id or "")
        )
    return rows
