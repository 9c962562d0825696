"""Gives a command its client: one for the running worker, or one for a new private worker."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import stoker
from stoker.api.launch import find_addresses
from stoker.cli import terminal
from stoker.cli.progress import ProgressDisplay
from stoker.core.transport import resolve_address
from stoker_protocol.messages import Request
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.settings import Address

T = TypeVar("T")

# The worker that STOKER_ENDPOINT names may be starting or restarting, so wait briefly for it.
_CONNECT_SECONDS = 1.0


def connect_if_running() -> stoker.Client | None:
    """Return None if no worker is at the default endpoint. One at STOKER_ENDPOINT must exist."""
    key, server_key = os.environ.get("STOKER_KEY"), os.environ.get("STOKER_SERVER_KEY")
    listening = _is_listening(find_addresses(None, key, server_key)[0])
    if not listening and not os.environ.get("STOKER_ENDPOINT"):
        return None
    with ExitStack() as on_failure:
        client = on_failure.enter_context(stoker.connect(key=key, server_key=server_key))
        notice = terminal.DelayedNotice(
            "The worker does not answer. Waiting for it, or for its replacement."
        )
        client.on_worker_lost(notice.start)
        client.on_worker_back(notice.cancel)
        with notice:
            client.keep_alive(timeout=None if listening else _CONNECT_SECONDS)
        on_failure.pop_all()
    return client


def connect_or_fail() -> stoker.Client:
    if client := connect_if_running():
        return client
    raise stoker.WorkerUnavailableError("No worker is running. Start one with `stoker serve`.")


def spawn_private(*, offline: bool = False) -> stoker.Client:
    return stoker.spawn(offline=offline, log_file=None if terminal.is_debugging() else os.devnull)


def connect_or_spawn(*, offline: bool = False) -> stoker.Client:
    """A running worker may download, so with `offline` it is used only if the user named it."""
    if offline and not os.environ.get("STOKER_ENDPOINT"):
        return spawn_private(offline=True)
    return connect_if_running() or spawn_private()


def load_model(client: stoker.Client, model: str, options: dict[str, Any]) -> stoker.ModelInfo:
    """Load a model with a progress bar, and print its warnings."""
    with ProgressDisplay() as display:
        info: stoker.ModelInfo = client.reload(model, on_progress=display.show, **options)
    for warning in info.warnings:
        terminal.print_warning(warning)
    return info


def load_entry(
    client: stoker.Client, model: str, options: dict[str, Any]
) -> tuple[CatalogueEntry, stoker.ModelInfo]:
    """Like `load_model`, and also return the entry with which a gateway serves that model."""
    info = load_model(client, model, options)
    loaded_with = client._connection.state.options[info.model_id]
    return CatalogueEntry(model, info.model_id, loaded_with), info


def admin_request(client: stoker.Client, request: Callable[..., Request], returns: type[T]) -> T:
    """Send a request that only the worker's owner may make. The Python API has none of these."""
    return client._factory.ask(request, returns, None).wait()


def _is_listening(address: Address) -> bool:
    """Probe the endpoint with a plain socket.

    ZeroMQ hides a refused connection, and a timeout cannot tell an absent worker from a busy one.
    """
    with suppress(OSError, ValueError):
        if (resolved := resolve_address(address)) is None:
            return False
        if sys.platform != "win32" and resolved.endpoint.startswith("ipc://"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_CONNECT_SECONDS)
                return probe.connect_ex(resolved.endpoint.removeprefix("ipc://")) == 0
        if (url := urlsplit(resolved.endpoint)).scheme == "tcp" and url.port:
            socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
            return True
    return False
