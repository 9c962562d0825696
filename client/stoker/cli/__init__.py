"""The `stoker` command."""

import os
import sys

import typer

from stoker.cli import gateway, keygen, run, serve, worker
from stoker_protocol.errors import StokerError

app = typer.Typer(
    help="Run local language models in a worker process.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run.run, serve.serve, worker.worker, gateway.gateway, keygen.keygen):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="stoker")
    except StokerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python complains as it flushes.
        sys.exit(1)
