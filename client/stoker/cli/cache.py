"""`stoker cache`: the KV states that workers keep on disk."""

from contextlib import suppress

import typer

from stoker.cli import terminal
from stoker.config import paths

app = typer.Typer()


@app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """Manage the prompts and answers that are cached on disk."""
    if context.invoked_subcommand is None:
        terminal.say(context.get_help())


@app.command()
def clear() -> None:
    """Delete the KV states on disk. This is safe while workers run."""
    home = paths.find_home()
    count = size = 0
    # Only files are deleted, so a worker can go on writing. It treats a missing one as a miss.
    for folder in (home / "cache", *home.glob("run/*/cache")):
        with suppress(FileNotFoundError):
            for path in list(folder.iterdir()):
                if path.suffix in (".state", ".partial"):
                    with suppress(FileNotFoundError):  # A worker has renamed or removed it.
                        length = path.stat().st_size
                        path.unlink()
                        count, size = count + 1, size + length
    terminal.say(f"Deleted {terminal.counted(count, 'file')} ({terminal.size(size)}) from {home}")
