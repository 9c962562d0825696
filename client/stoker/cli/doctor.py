"""`stoker doctor`: reports what this installation can do, what is wrong, and how to fix it.

It detects the machine's GPUs without llama.cpp, so it can tell when the build cannot use one.
"""

import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from typer import Exit

import stoker
from stoker.cli import clients, options, terminal
from stoker.cli.terminal import ExitCode, format_bytes
from stoker.config import paths
from stoker_protocol.gpus import (
    BINDING,
    Gpu,
    explain_missing_backend,
    find_system_gpus,
    reinstall_command,
)

Level = Literal["problem", "note"]


class Finding(msgspec.Struct):
    """A problem or a note, with a shell command that fixes or diagnoses it if there is one."""

    level: Level
    text: str
    command: str | None = None


class DoctorReport(msgspec.Struct, rename="camel"):
    """Everything that `stoker doctor` prints. It is also the shape of its JSON output."""

    versions: dict[str, str]
    home: str
    free_disk_bytes: int
    gpus: list[str]
    """The GPUs that the system has. `device` is the one that llama.cpp uses."""
    gpu_backends: list[str] | None = None
    device: str | None = None
    memory_budget: int | None = None
    running_pid: int | None = None
    findings: list[Finding] = []


def doctor(as_json: options.Json = False) -> None:
    """Check the installation and the GPU, and suggest fixes."""
    report = _diagnose()
    if as_json:
        terminal.print_json(report)
    else:
        terminal.print_line(_format_report(report))
    if any(finding.level == "problem" for finding in report.findings):
        raise Exit(ExitCode.FAILED)


def _diagnose() -> DoctorReport:
    home, gpus = paths.find_home(), find_system_gpus()
    versions = stoker_versions() | {"python": platform.python_version()}
    report = DoctorReport(versions, str(home), _free_disk(home), [gpu.name for gpu in gpus])
    if "stoker" not in versions:
        report.findings.append(Finding("note", "Only the client is installed, and no worker."))
    else:
        _check_new_worker(report, gpus)
        if "stoker-client" in versions:
            text = (
                "stoker and stoker-client are both installed, and share their files. After you"
                " uninstall stoker-client, reinstall stoker."
            )
            level: Level = "note" if versions["stoker"] == versions["stoker-client"] else "problem"
            report.findings.append(Finding(level, text))
    report.findings += _check_running_worker(report)
    return report


def _check_new_worker(report: DoctorReport, gpus: list[Gpu]) -> None:
    """Start a new worker, because a running one may predate the build or be on another machine."""
    report.versions[BINDING] = binding_version = _binding_version()
    try:
        with clients.spawn_private(offline=True) as client:
            status = client.status()
    except stoker.WorkerUnavailableError as error:
        last_log_line = error.details.get("log", [])[-1:]
        text = " ".join([error.message.splitlines()[0], *last_log_line])
        gpu = next((each for each in gpus if not each.is_slow), None)
        is_native_fault = any(word in text for word in ("llama", "ggml", "shared", "signal"))
        fix = reinstall_command(binding_version, gpu) if is_native_fault else None
        report.findings.append(Finding("problem", text, fix))
    except stoker.StokerError as error:
        report.findings.append(Finding("problem", error.message))
    else:
        report.gpu_backends, report.device = status.gpu_backends, status.device
        report.memory_budget = status.memory_budget
        if gpus and status.device == "CPU":
            finding = explain_unused_gpu(gpus[0], status.gpu_backends, binding_version)
            report.findings.append(finding)


def explain_unused_gpu(gpu: Gpu, built_backends: list[str], binding_version: str) -> Finding:
    level: Level = "note" if gpu.is_slow else "problem"
    if backend := gpu.usable_backend(built_backends):
        text = (
            f"llama.cpp is built for {backend}, but does not find the {gpu.name}. Check its driver,"
            " and that no variable such as CUDA_VISIBLE_DEVICES hides it."
        )
        return Finding(level, text, {"cuda": "nvidia-smi", "vulkan": "vulkaninfo"}.get(backend))
    return Finding(level, explain_missing_backend(gpu), reinstall_command(binding_version, gpu))


def _check_running_worker(report: DoctorReport) -> Iterator[Finding]:
    try:
        if client := clients.connect_if_running():
            with client:
                status = client.status()
            report.running_pid = status.pid
            if report.device not in (None, status.device):
                text = f"The running worker is on {status.device}. A new one gets {report.device}."
                yield Finding("note", text)
    except stoker.StokerError as error:
        yield Finding("problem", terminal.format_error(error))


def stoker_versions() -> dict[str, str]:
    """The version of each of Stoker's distributions that is installed, the full one first."""
    from importlib import metadata

    names = ("stoker", "stoker-client")
    return {
        name: metadata.version(name) for name in names if any(metadata.distributions(name=name))
    }


def _binding_version() -> str:
    """If the binding is not installed, give the version that Stoker pins, for the rebuild."""
    from importlib import metadata

    try:
        return metadata.version(BINDING)
    except metadata.PackageNotFoundError:
        pin = next(line for line in metadata.requires("stoker") or [] if BINDING in line)
        return pin.partition("==")[2]


def _free_disk(home: Path) -> int:
    return shutil.disk_usage(next(path for path in (home, *home.parents) if path.exists())).free


def _format_report(report: DoctorReport) -> str:
    backends = report.gpu_backends
    rows = [
        *report.versions.items(),
        ("home", f"{report.home} ({format_bytes(report.free_disk_bytes)} free)"),
        ("system GPUs", ", ".join(report.gpus) or "none"),
        ("backends", backends is not None and ", ".join([*backends, "cpu"])),
        ("device", report.device),
        ("memory budget", report.memory_budget and format_bytes(report.memory_budget)),
        ("running worker", f"pid {report.running_pid}" if report.running_pid else "none"),
    ]
    findings = [
        f"{finding.level}: {finding.text}"
        + (f"\n\n    {finding.command}" if finding.command else "")
        for finding in report.findings
    ]
    table = terminal.format_table(row for row in rows if row[1])
    return "\n\n".join([table, *(findings or ["No problems found."])])
