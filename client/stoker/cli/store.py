"""`stoker pull`, `ls`, `show` and `rm`: the model store.

`stoker cache`: the KV states that workers keep on disk.
"""

import time
from contextlib import suppress

import msgspec
import typer

from stoker import ModelInfo, StoredModel
from stoker.cli import clients, options, terminal
from stoker.cli.gguf_header import Header, read_header
from stoker.cli.progress import ProgressDisplay
from stoker.config import paths


def pull(models: clients.Models, as_json: terminal.Json = False) -> None:
    """Download or import models. An interrupted pull resumes."""
    with clients.any_worker() as client:
        for name in models:
            with ProgressDisplay() as display:
                model = client.models.pull(name, on_progress=display.show)
            if as_json:
                terminal.say_json(model)
            else:
                terminal.say(f"Stored {model.id} ({terminal.size(model.size)})")


def ls(as_json: terminal.Json = False) -> None:
    """List the stored models, and the unfinished downloads."""
    with clients.any_worker() as client:
        models = client.models.list()
    if as_json:
        return terminal.say_json(models)
    rows = [(each.id, terminal.size(each.size), _age(each), _state(each)) for each in models]
    terminal.say(terminal.columns([("NAME", "SIZE", "MODIFIED", "STATE"), *rows]))


def show(
    model: clients.Model, offline: options.Offline = False, as_json: terminal.Json = False
) -> None:
    """Describe a model, without downloading or loading it."""
    with clients.any_worker(offline=offline) as client:
        stored = client.models.retrieve(model)
    header = read_header(stored.path) if stored.path else None
    if as_json:
        return terminal.say_json(msgspec.to_builtins(stored) | {"header": header})
    to_fetch = f"no, {terminal.size(stored.download_size)} to download"
    rows = [
        ("name", stored.id),
        *(_facts(header) if header else []),
        ("size", terminal.size(stored.size)),
        ("stored", stored.path or ("yes" if stored.stored else to_fetch)),
        ("modified", _age(stored)),
        ("vision", "yes" if stored.vision else "no"),
        ("fits in memory", "yes" if stored.fits else "no"),
        ("loaded", _placement(stored.loaded) if stored.loaded else ""),
    ]
    terminal.say(terminal.columns(row for row in rows if row[1]))


def rm(models: clients.Models) -> None:
    """Delete stored models."""
    with clients.any_worker() as client:
        for name in models:
            client.models.delete(name)
            terminal.say(f"Deleted {name}")


def _state(model: StoredModel) -> str:
    if not model.stored:
        return "unfinished"
    return "loaded" if model.loaded else "stored"


def _age(model: StoredModel) -> str:
    return f"{terminal.duration(time.time() - model.modified)} ago" if model.modified else ""


def _facts(header: Header) -> list[tuple[str, object]]:
    millions = (header.parameters or 0) / 1e6
    parameters = f"{millions / 1e3:.1f}B" if millions >= 999 else f"{millions:.3g}M"
    return [
        ("architecture", header.architecture),
        ("parameters", header.parameters and parameters),
        ("quantization", header.quantization),
        ("trained context", header.trained_context),
        ("license", header.license),
    ]


def _placement(model: ModelInfo) -> str:
    memory = terminal.size(model.memory_bytes)
    return f"on {model.device}, in {memory}, with a context of {model.context_size}"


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
