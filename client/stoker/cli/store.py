"""The commands for what Stoker keeps on disk: `pull`, `ls`, `show`, `rm` and `cache clear`."""

import time
from contextlib import suppress

import msgspec
import typer

from stoker import LoadPlan, ModelDetails, ModelInfo, StoredModel
from stoker.cli import clients, options, terminal
from stoker.cli.gguf_header import read_summary
from stoker.cli.progress import ProgressDisplay
from stoker.cli.terminal import format_bytes
from stoker.config import paths

cache_app = typer.Typer()


def pull(models: options.Models, as_json: options.Json = False) -> None:
    """Download or import models. An interrupted pull resumes."""
    with clients.connect_or_spawn() as client:
        for name in models:
            with ProgressDisplay() as display:
                model = client.models.pull(name, on_progress=display.show)
            if as_json:
                terminal.print_json(model)
            else:
                terminal.print_line(f"Stored {model.id} ({format_bytes(model.size)})")


def ls(as_json: options.Json = False) -> None:
    """List stored models and unfinished downloads."""
    with clients.connect_or_spawn() as client:
        models = client.models.list()
    if as_json:
        return terminal.print_json(models)
    rows = [(model.id, format_bytes(model.size), _age(model), _state(model)) for model in models]
    terminal.print_line(terminal.format_table([("NAME", "SIZE", "MODIFIED", "STATE"), *rows]))


def show(
    model: options.Model, offline: options.Offline = False, as_json: options.Json = False
) -> None:
    """Describe a model without downloading or loading it."""
    with clients.connect_or_spawn(offline=offline) as client:
        entry = client.models.retrieve(model)
    if as_json:
        summary = read_summary(entry.path) if entry.path else None
        if summary and entry.details:
            summary.quantization = entry.details.quantization
        return terminal.print_json(msgspec.to_builtins(entry) | {"header": summary})
    terminal.print_line(terminal.format_table(describe_model(entry)))


def describe_model(entry: StoredModel) -> list[tuple[str, object]]:
    summary = read_summary(entry.path) if entry.path else None
    not_stored = f"no, {format_bytes(entry.download_size)} to download"
    rows = [
        ("name", entry.id),
        ("type", entry.model_type),
        ("capabilities", ", ".join(entry.capabilities)),
        *(_details_rows(entry.details) if entry.details else []),
        ("quantizations", ", ".join(entry.quantizations)),
        ("license", summary and summary.license),
        ("size", format_bytes(entry.size)),
        ("stored", entry.path or ("yes" if entry.stored else not_stored)),
        ("modified", _age(entry)),
        ("vision", "yes" if entry.vision else "no"),
        ("fits in memory", "yes" if entry.fits else None if entry.load_error else "no"),
        ("cannot load", entry.load_error),
        *(_plan_rows(entry.plan) if entry.plan else []),
        ("loaded", _describe_loaded(entry.loaded) if entry.loaded else ""),
        ("sampling", entry.loaded and terminal.format_sampling(entry.loaded.sampling)),
    ]
    return [row for row in rows if row[1]]


def rm(models: options.Models) -> None:
    """Delete stored models."""
    with clients.connect_or_spawn() as client:
        for name in models:
            client.models.delete(name)
            terminal.print_line(f"Deleted {name}")


@cache_app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """Manage the on-disk KV cache of prompts and answers."""
    if context.invoked_subcommand is None:
        terminal.print_line(context.get_help())


@cache_app.command()
def clear() -> None:
    """Delete the on-disk KV cache. This is safe while workers run."""
    home = paths.find_home()
    count = total_bytes = 0
    # The folders stay, so a running worker can go on writing. It treats a missing file as a miss.
    for folder in (home / "cache", *home.glob("run/*/cache")):
        with suppress(FileNotFoundError):
            for path in list(folder.iterdir()):
                if path.suffix in (".state", ".partial"):
                    with suppress(FileNotFoundError):  # A worker has renamed or removed the file.
                        size = path.stat().st_size
                        path.unlink()
                        count, total_bytes = count + 1, total_bytes + size
    files = terminal.format_count(count, "file")
    terminal.print_line(f"Deleted {files} ({format_bytes(total_bytes)}) from {home}")


def _state(model: StoredModel) -> str:
    if not model.stored:
        return "unfinished"
    return "loaded" if model.loaded else "stored"


def _age(model: StoredModel) -> str:
    return f"{terminal.format_duration(time.time() - model.modified)} ago" if model.modified else ""


def _details_rows(details: ModelDetails) -> list[tuple[str, object]]:
    millions = details.parameter_count / 1e6
    return [
        ("architecture", details.architecture),
        ("parameters", f"{millions / 1e3:.1f}B" if millions >= 999 else f"{millions:.3g}M"),
        ("quantization", details.quantization),
        ("trained context", details.trained_context_size),
    ]


def _plan_rows(plan: LoadPlan) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("context", plan.context_size)]
    for use in plan.devices:
        parts = [
            terminal.format_count(use.layers, "layer"),
            f"{format_bytes(use.weight_bytes)} of weights",
            f"{format_bytes(use.context_bytes)} of KV cache",
            f"{format_bytes(use.compute_bytes)} for computing",
        ]
        rows.append((f"on {use.device}", ", ".join(parts)))
    if plan.draft_bytes:
        drafter = "MTP head" if plan.mtp else "draft model"
        rows.append((drafter, f"{format_bytes(plan.draft_bytes)} of those weights"))
    experts = plan.cpu_expert_layers
    return [*rows, ("experts in RAM", experts and terminal.format_count(experts, "layer"))]


def _describe_loaded(model: ModelInfo) -> str:
    memory = format_bytes(model.memory_bytes)
    return f"on {model.device}, in {memory}, with a context of {model.context_size}"
