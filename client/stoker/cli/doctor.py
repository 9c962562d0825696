"""`stoker doctor`: what this installation can do, what is wrong with it, and the cure."""

import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from typer import Exit

import stoker
from stoker.cli import exits, hardware, reach, terminal
from stoker.config import paths


class Finding(msgspec.Struct):
    level: Literal["problem", "note"]
    text: str
    command: str | None = None


class Report(msgspec.Struct, rename="camel"):
    versions: dict[str, str]
    home: str
    free_disk_bytes: int
    gpus: list[str]
    """What the system has. `device` is what llama.cpp uses."""
    gpu_backends: list[str] | None = None
    device: str | None = None
    memory_budget: int | None = None
    running_pid: int | None = None
    findings: list[Finding] = []


def doctor(as_json: terminal.Json = False) -> None:
    """Check the installation and the GPU, and say how to fix them."""
    report = examine()
    if as_json:
        terminal.say_json(report)
    else:
        terminal.say(_page(report))
    if any(each.level == "problem" for each in report.findings):
        raise Exit(exits.FAILED)


def examine() -> Report:
    """It asks a new worker, as a running one may be older than the build, or on another machine."""
    home, gpus = paths.find_home(), hardware.find_gpus()
    report = Report(_versions(), str(home), _free_disk(home), [each.name for each in gpus])
    binding = report.versions[hardware.BINDING]
    try:
        with reach.private(offline=True) as client:
            status = client.status()
    except stoker.WorkerUnavailableError as error:
        said = error.details.get("log", [])[-1:]
        text = " ".join([error.message.splitlines()[0], *said])
        backend = hardware.REMEDIES[gpus[0].vendor].backends[0] if gpus else None
        native = any(sign in text for sign in ("llama", "ggml", "shared", "signal"))
        cure = hardware.build_command(binding, backend) if native else None
        report.findings.append(Finding("problem", text, cure))
    except stoker.StokerError as error:
        report.findings.append(Finding("problem", error.message))
    else:
        report.gpu_backends, report.device = status.gpu_backends, status.device
        report.memory_budget = status.memory_budget
        if gpus and status.device == "CPU":
            report.findings.append(unused_gpu(gpus[0], status.gpu_backends, binding))
    report.findings += _check_running(report)
    return report


def unused_gpu(gpu: hardware.Gpu, built_with: list[str], binding: str) -> Finding:
    remedy = hardware.REMEDIES[gpu.vendor]
    # Most of Intel's are built into the processor, and no faster than it.
    level: Literal["problem", "note"] = "note" if gpu.vendor == "Intel" else "problem"
    if able := [each for each in remedy.backends if each in built_with]:
        text = (
            f"llama.cpp is built for {able[0]}, but does not find the {gpu.name}. Check its driver,"
            " and that no variable such as CUDA_VISIBLE_DEVICES hides it."
        )
        return Finding(level, text, {"cuda": "nvidia-smi", "vulkan": "vulkaninfo"}.get(able[0]))
    text = f"This build of llama.cpp cannot use the {gpu.name}. With {remedy.needs}, rebuild it:"
    return Finding(level, text, hardware.build_command(binding, remedy.backends[0]))


def _check_running(report: Report) -> Iterator[Finding]:
    try:
        if client := reach.running():
            with client:
                status = client.status()
            report.running_pid = status.pid
            if report.device not in (None, status.device):
                text = f"The running worker is on {status.device}. A new one gets {report.device}."
                yield Finding("note", text)
    except stoker.StokerError as error:
        yield Finding("problem", exits.one_line(error))


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"stoker": metadata.version("stoker"), "python": platform.python_version()}
    try:
        return versions | {hardware.BINDING: metadata.version(hardware.BINDING)}
    except metadata.PackageNotFoundError:
        pin = next(each for each in metadata.requires("stoker") or [] if hardware.BINDING in each)
        return versions | {hardware.BINDING: pin.partition("==")[2]}


def _free_disk(home: Path) -> int:
    return shutil.disk_usage(next(each for each in (home, *home.parents) if each.exists())).free


def _page(report: Report) -> str:
    backends = report.gpu_backends
    rows = [
        *report.versions.items(),
        ("home", f"{report.home} ({terminal.size(report.free_disk_bytes)} free)"),
        ("system's GPUs", ", ".join(report.gpus) or "none"),
        ("backends", backends is not None and ", ".join([*backends, "cpu"])),
        ("models run on", report.device),
        ("memory for them", report.memory_budget and terminal.size(report.memory_budget)),
        ("running worker", f"pid {report.running_pid}" if report.running_pid else "none"),
    ]
    findings = [
        f"{each.level}: {each.text}" + (f"\n\n    {each.command}" if each.command else "")
        for each in report.findings
    ]
    facts = terminal.columns(row for row in rows if row[1])
    return "\n\n".join([facts, *(findings or ["No problems found."])])
