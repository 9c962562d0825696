"""Puts the commands together, and turns whatever one raises into a line and an exit code."""

import sys
from typing import Annotated

import typer

from stoker.cli import bench, completion, doctor, exits, ps, run, serve, store, terminal

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(run.run, store.pull, store.ls, store.show, store.rm, ps.ps, ps.cancel, ps.unload),
    *(serve.serve, serve.worker, serve.gateway, serve.keygen, doctor.doctor, bench.bench),
):
    app.command()(command)
app.add_typer(store.app, name="cache")
# What Ollama calls them.
app.command("list", hidden=True)(store.ls)
app.command("stop", hidden=True)(ps.unload)


@app.callback(invoke_without_command=True)
def stoker(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False,
) -> None:
    """Run local language models in a worker process."""
    if version:
        from importlib import metadata

        terminal.say(f"stoker {metadata.version('stoker')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        terminal.say(context.get_help())


def run_command() -> int | None:
    terminal.prepare()
    try:
        with completion.whole_words():
            code: int | None = app(prog_name="stoker", standalone_mode=False)
        terminal.write("")  # A closed pipe may show only as the last of the output is flushed.
    except SystemExit as stop:
        if not isinstance(stop.__context__, BrokenPipeError):
            raise
        terminal.discard(sys.__stdout__)  # typer met a closed pipe in its own output, such as help.
        return exits.CLOSED_PIPE
    except Exception as error:
        if exits.debugging():
            raise
        terminal.complain(exits.one_line(error))
        return exits.code_for(error)
    return code
