"""Finds a worker for a command: the running one, or else a private one."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from typer import Argument

import stoker
from stoker.api.launch import find_addresses
from stoker.cli import exits, terminal
from stoker.core.transport import resolve_address
from stoker_protocol.messages import Request
from stoker_protocol.settings import Address

T = TypeVar("T")

_SECONDS_TO_APPEAR = 1.0  # A worker that is named may be starting, or between two processes.


def running() -> stoker.Client | None:
    """A worker that STOKER_ENDPOINT names must be there. The default one need not be."""
    key, server_key = os.environ.get("STOKER_KEY"), os.environ.get("STOKER_SERVER_KEY")
    listening = _is_listening(find_addresses(None, key, server_key)[0])
    if not listening and not os.environ.get("STOKER_ENDPOINT"):
        return None
    with ExitStack() as on_failure:
        client = on_failure.enter_context(stoker.connect(key=key, server_key=server_key))
        reminder = terminal.Reminder("The worker does not answer. Waiting for it, or for another.")
        client.on_worker_lost(reminder.start)
        client.on_worker_back(reminder.cancel)
        with reminder:
            client.keep_alive(timeout=None if listening else _SECONDS_TO_APPEAR)
        on_failure.pop_all()
    return client


def required() -> stoker.Client:
    if client := running():
        return client
    raise stoker.WorkerUnavailableError("No worker is running. Start one with `stoker serve`.")


def private(*, offline: bool = False) -> stoker.Client:
    return stoker.spawn(offline=offline, log_file=None if exits.debugging() else os.devnull)


def any_worker(*, offline: bool = False) -> stoker.Client:
    """A running worker may download, so `offline` uses one only if it is named."""
    if offline and not os.environ.get("STOKER_ENDPOINT"):
        return private(offline=True)
    return running() or private()


def ask(client: stoker.Client, request: Callable[..., Request], returns: type[T]) -> T:
    """For the owner's requests, which have no place in the Python API."""
    return client._factory.ask(request, returns, None).wait()


def _is_listening(address: Address) -> bool:
    """ZeroMQ hides a refused connection, and no timeout tells an absent worker from a busy one."""
    with suppress(OSError, ValueError):
        if (found := resolve_address(address)) is None:
            return False
        if sys.platform != "win32" and found.endpoint.startswith("ipc://"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_SECONDS_TO_APPEAR)
                return probe.connect_ex(found.endpoint.removeprefix("ipc://")) == 0
        if (url := urlsplit(found.endpoint)).scheme == "tcp" and url.port:
            socket.create_connection((url.hostname, url.port), _SECONDS_TO_APPEAR).close()
            return True
    return False


def complete_model(incomplete: str) -> list[str]:
    with suppress(stoker.StokerError), any_worker() as client:
        names = [*client.status().catalogue, *(each.id for each in client.models.list())]
        return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]
    return []


_MODEL = "A .gguf file, a checkpoint folder, owner/repo[:QUANT] or a catalogue id."
Model = Annotated[str, Argument(help=_MODEL, autocompletion=complete_model)]
Models = Annotated[list[str], Argument(help=_MODEL, autocompletion=complete_model)]
