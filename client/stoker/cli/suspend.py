"""`stoker suspend` and `resume`: lend the running worker's device to another program."""

import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Annotated

from typer import Argument, Exit, Option

from stoker.cli import clients, terminal
from stoker.cli.child import run_in_foreground
from stoker.core.call import new_id
from stoker_protocol import messages as m
from stoker_protocol.codec import validate
from stoker_protocol.errors import ConfigError, StreamNotFoundError
from stoker_protocol.results import Suspension, describe_suspensions


def suspend(
    command: Annotated[
        list[str] | None,
        Argument(metavar="[-- COMMAND...]", help="Run this, and resume when it ends."),
    ] = None,
    reason: Annotated[
        str, Option(metavar="TEXT", help="What waiting clients are told. Default: the command.")
    ] = "",
) -> None:
    """Free all of the worker's GPU memory. Answers wait, and go on after `stoker resume`."""
    if command:
        raise Exit(_run_suspended(command, reason))
    params = validate({"suspensionId": new_id(), "reason": reason}, m.SuspendParams)
    with clients.connect_or_fail() as client:
        clients.admin_request(client, partial(m.SuspendWorker, params), NoneType)
    terminal.print_line("Suspended. `stoker resume` lets the worker go on.")


def resume(
    suspension: Annotated[
        str | None,
        Argument(metavar="[ID]", help="End only this suspension, as `stoker ps` lists it."),
    ] = None,
) -> None:
    """End every suspension, so that the worker loads its models and its answers go on."""
    with clients.connect_or_fail() as client:
        if suspension:
            ids = [each.id for each in client.status().suspensions]
            if len(matches := [each for each in ids if each.startswith(suspension)]) != 1:
                raise StreamNotFoundError(f"{len(matches)} suspensions match the id {suspension}")
        params = m.ResumeParams(matches[0] if suspension else None)
        ended = clients.admin_request(client, partial(m.ResumeWorker, params), list[Suspension])
        if others := client.status().suspensions:
            terminal.print_line(f"That suspension has ended. {describe_suspensions(others)}.")
        else:
            terminal.print_line("Resumed." if ended else "The worker is not suspended.")


def _run_suspended(command: list[str], reason: str) -> int:
    if (program := shutil.which(command[0])) is None:
        raise ConfigError(f"{command[0]} is not a program, or is not on the PATH")
    with ExitStack() as stack:
        if client := clients.connect_if_running():
            stack.enter_context(client)
            # Every client is told the reason, so it leaves out the arguments, which may be secret.
            name = "".join(filter(str.isprintable, Path(program).name))[: m.MAX_REASON_LENGTH]
            stack.enter_context(client.suspend(reason or name))
        else:
            terminal.print_note("No worker is running, so there is none to suspend.")
        return run_in_foreground([program, *command[1:]])
