"""`stoker ps`, `cancel` and `unload`: inspect the running worker, and stop its work."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import msgspec
from typer import Argument, Option

import stoker
from stoker.cli import clients, options, terminal
from stoker.cli.terminal import format_bytes, format_duration
from stoker.config import paths
from stoker_protocol import messages as m
from stoker_protocol.model_names import canonical_name
from stoker_protocol.results import OpenRequest

_FIRST_SAMPLE_SECONDS, _SAMPLE_SECONDS = 0.5, 1.0
_SHORT_ID_LENGTH = 8


class _WorkerSnapshot(msgspec.Struct):
    """One reading of the worker's state, with its throughput since the previous reading."""

    status: stoker.Status
    tokens_per_second: float
    requests: list[OpenRequest] | None
    """None for a remote client, which is not allowed to list requests."""


def ps(
    watch: Annotated[bool, Option("--watch", "-w", help="Refresh every second.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the running worker's models, load and open requests."""
    with clients.connect_or_fail() as client:
        if watch and not as_json and terminal.supports_ansi(sys.stdout):
            return _show_live(_snapshots(client))
        for snapshot in _snapshots(client):
            if as_json:
                terminal.print_json(_to_json(snapshot))
            else:
                terminal.print_line(_format_snapshot(snapshot) + ("\n" if watch else ""))
            if not watch:
                return


def cancel(
    ids: Annotated[
        list[str], Argument(help="Request ids from `stoker ps`, or unique prefixes of them.")
    ],
) -> None:
    """Cancel open requests, whichever client made them."""
    with clients.connect_or_fail() as client:
        for request_id in ids:
            request = partial(m.CancelRequest, m.CancelParams(request_id))
            ended = clients.admin_request(client, request, OpenRequest)
            terminal.print_line(f"Cancelled {ended.id} after {format_duration(ended.age_seconds)}")


def unload(models: options.Models) -> None:
    """Unload models from memory, whichever clients loaded them."""
    with clients.connect_or_fail() as client:
        loaded = {model.model_id for model in client.status().models}
        for name in models:
            params = m.StoreParams(name if name in loaded else paths.locate_model(name))
            if open_requests := clients.admin_request(client, partial(m.EvictModel, params), int):
                requests = terminal.format_count(open_requests, "open request")
                terminal.print_line(f"{name} will be unloaded after {requests}")
            else:
                terminal.print_line(f"Unloaded {name}")


def _snapshots(client: stoker.Client) -> Iterator[_WorkerSnapshot]:
    """Throughput needs two readings, so a busy worker's first snapshot comes after a pause."""
    previous, previous_time = client.status(), time.monotonic()
    time.sleep(_FIRST_SAMPLE_SECONDS if previous.streams else 0)
    while True:
        status, now = client.status(), time.monotonic()
        tokens = status.counters.completion_tokens
        if status.worker_id == previous.worker_id:  # A restarted worker counts from zero.
            tokens -= previous.counters.completion_tokens
        try:
            requests = clients.admin_request(client, m.ListRequests, list[OpenRequest])
        except stoker.AccessDeniedError:
            requests = None
        status.clients -= 1  # Do not count this command's own client.
        yield _WorkerSnapshot(status, tokens / (now - previous_time) if tokens else 0.0, requests)
        previous, previous_time = status, now
        time.sleep(_SAMPLE_SECONDS)


def _show_live(snapshots: Iterator[_WorkerSnapshot]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, screen=True) as live:
        for snapshot in snapshots:
            text = Text(_format_snapshot(snapshot), no_wrap=True, overflow="ellipsis")
            live.update(text, refresh=True)


def _to_json(snapshot: _WorkerSnapshot) -> object:
    extra = {"tokensPerSecond": snapshot.tokens_per_second, "requests": snapshot.requests}
    return msgspec.to_builtins(snapshot.status) | extra


def _format_snapshot(snapshot: _WorkerSnapshot) -> str:
    status, queue = snapshot.status, snapshot.status.queue
    used = sum(model.memory_bytes for model in status.models)
    summary: list[tuple[object, ...]] = [
        ("worker", f"pid {status.pid}, on {status.device}"),
        *([("standby", f"pid {status.standby_pid}")] if status.standby_pid else []),
        ("memory", f"{format_bytes(used)} of {format_bytes(status.memory_budget)}"),
        ("clients", status.clients),
        ("queue", f"{queue.running} running, {queue.waiting} waiting, {queue.paused} paused"),
        ("speed", f"{snapshot.tokens_per_second:.1f} tokens/s"),
    ]
    if status.suspensions:
        summary.insert(1, ("state", "suspended"))
    tables = [
        summary,
        _suspension_rows(status.suspensions),
        _model_rows(status.models),
        _request_rows(snapshot.requests or []),
    ]
    return "\n\n".join(terminal.format_table(rows) for rows in tables if len(rows) > 1)


def _suspension_rows(suspensions: list[stoker.Suspension]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = [("SUSPENSION", "AGE", "UNTIL", "REASON")]
    for each in suspensions:
        until = "its client ends" if each.held else "stoker resume"
        age = format_duration(time.time() - each.since)
        rows.append((each.id[:_SHORT_ID_LENGTH], age, until, each.reason))
    return rows


def _model_rows(models: list[stoker.ModelInfo]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = [("MODEL", "DEVICE", "MEMORY", "CONTEXT")]
    for model in models:
        device = f"{model.device}, {model.gpu_layers} layers" if model.gpu_layers else model.device
        memory = format_bytes(model.memory_bytes)
        rows.append((_display_name(model), device, memory, model.context_size))
    return rows


def _display_name(model: stoker.ModelInfo) -> str:
    """Return the id that `stoker ls` shows, after the catalogue id if it was loaded by one."""
    stored_id = model.stored_id or model.model_id
    if f"{canonical_name(stored_id)}:".startswith(f"{canonical_name(model.model_id)}:"):
        return stored_id
    return f"{model.model_id} ({stored_id})"


def _request_rows(requests: list[OpenRequest]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = [("REQUEST", "KIND", "AGE", "TOKENS", "MODEL")]
    for request in requests:
        prefix = request.id[:_SHORT_ID_LENGTH]
        is_unique = sum(other.id.startswith(prefix) for other in requests) == 1
        shown_id = prefix if is_unique else request.full_id
        kind = request.kind.removesuffix("StreamInit").removesuffix("NonStreaming")
        age = format_duration(request.age_seconds)
        rows.append((shown_id, kind, age, request.tokens, request.model_id or ""))
    return rows
