"""Registers the commands, runs one, and turns any exception into one line and an exit code."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import pairwise
from typing import Annotated

import typer

from stoker.cli import batch, bench, doctor, launch, ps, run, serve, store, suspend, terminal
from stoker.cli.terminal import ExitCode
from stoker_protocol import errors

_UsageError = typer.BadParameter.__mro__[1]  # typer does not export it.
_ERRORS_BY_CODE = {
    ExitCode.BAD_INPUT: (_UsageError, errors.InvalidRequestError, errors.ConfigError),
    ExitCode.NOT_FOUND: (errors.ModelNotFoundError, errors.StreamNotFoundError),
    ExitCode.NO_WORKER: (errors.WorkerUnavailableError,),
    ExitCode.DENIED: (errors.AccessDeniedError,),
}
_BASH_WORD_BREAKS = re.compile("[:=@]+")

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(run.run, store.pull, store.ls, store.show, store.rm, ps.ps, ps.cancel, ps.unload),
    *(batch.batch, suspend.suspend, suspend.resume),
    *(serve.serve, serve.worker, serve.gateway, serve.keygen, doctor.doctor, bench.bench),
):
    app.command()(command)
app.command(cls=launch.LaunchCommand)(launch.launch)
app.add_typer(store.cache_app, name="cache")
# Ollama's names for the same commands.
app.command("list", hidden=True)(store.ls)
app.command("stop", hidden=True)(ps.unload)


@app.callback(invoke_without_command=True)
def stoker(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False,
) -> None:
    """Run local language models in a worker process."""
    if version:
        terminal.print_line(" ".join(next(iter(doctor.stoker_versions().items()))))
        raise typer.Exit
    if context.invoked_subcommand is None:
        terminal.print_line(context.get_help())


def run_command() -> int | None:
    """Run the command that `sys.argv` names, and return its exit code."""
    terminal.configure_streams()
    try:
        with _bash_word_completion():
            code: int | None = app(prog_name="stoker", standalone_mode=False)
        terminal.write("")  # A closed pipe may show only when the last output is flushed.
    except SystemExit as stop:
        if not isinstance(stop.__context__, BrokenPipeError):
            raise
        terminal.silence(sys.__stdout__)  # typer met a closed pipe in its own output, such as help.
        return ExitCode.CLOSED_PIPE
    except Exception as error:
        if terminal.is_debugging():
            raise
        terminal.print_error(error)
        return _exit_code_for(error)
    return code


def _exit_code_for(error: Exception) -> ExitCode:
    codes = (code for code, kinds in _ERRORS_BY_CODE.items() if isinstance(error, kinds))
    return next(codes, ExitCode.FAILED)


@contextmanager
def _bash_word_completion() -> Iterator[None]:
    """Make tab completion work for words that bash splits, such as `owner/repo:Q8_0`.

    typer is given the words as they were typed, and bash only the part that it will replace.
    """
    if os.environ.get("_STOKER_COMPLETE") != "complete_bash":
        yield
        return
    # The installed completion script puts each of bash's words on its own line.
    pieces = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    words = _join_pieces(pieces)
    if words != pieces:
        os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    # bash replaces the text after the last `:` or `=`, or from the last `@` onwards.
    prefix = re.match(r".*([:=]|(?=@))", words[-1]) if not pieces[-1].endswith(words[-1]) else None
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            yield
    finally:
        for candidate in output.getvalue().splitlines():
            terminal.print_line(candidate.removeprefix(prefix[0] if prefix else ""))


def _join_pieces(pieces: list[str]) -> list[str]:
    """Undo bash's splitting. An empty piece is the cursor after a space, so it starts a word."""
    words = pieces[:1]
    for previous, piece in pairwise(pieces):
        if piece and (_BASH_WORD_BREAKS.fullmatch(piece) or _BASH_WORD_BREAKS.fullmatch(previous)):
            words[-1] += piece
        else:
            words.append(piece)
    return words
