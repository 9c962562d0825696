"""`stoker doctor`: what this installation can do, what is wrong with it, and the cure.

The GPUs that this machine has, whatever llama.cpp can see, and how to build for each.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from typer import Exit

import stoker
from stoker.cli import clients, exits, terminal
from stoker.config import paths

PCI_DEVICES = Path("/sys/bus/pci/devices")
BINDING = "llama-cpp-python"

_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_DISPLAY_CLASS = "0x03"


class Remedy(NamedTuple):
    backends: tuple[str, ...]
    """Those that can drive the vendor's GPUs. The first is the one to build."""
    needs: str


REMEDIES = {
    "NVIDIA": Remedy(("cuda", "vulkan"), "NVIDIA's driver and the CUDA toolkit"),
    "Apple": Remedy(("metal",), "Xcode's command line tools"),
    "AMD": Remedy(("vulkan", "hip"), "a Vulkan driver and the Vulkan SDK"),
    "Intel": Remedy(("vulkan", "sycl"), "a Vulkan driver and the Vulkan SDK"),
}
"""The vendor that is likeliest to be fast comes first."""


class Gpu(NamedTuple):
    vendor: str
    name: str


def find_gpus() -> list[Gpu]:
    """The best comes first."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [Gpu("Apple", "Apple silicon")]
    named = _ask_nvidia_smi()
    others = [each for each in _on_pci_bus() if not (named and each.vendor == "NVIDIA")]
    return sorted(named + others, key=lambda each: list(REMEDIES).index(each.vendor))


def build_command(version: str, backend: str | None) -> str:
    """Builds llama.cpp afresh in this environment. A cache would give the old build back."""
    if shutil.which("uv") and not find_spec("pip"):
        steps = [["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]]
    else:
        steps = [] if find_spec("pip") else [[sys.executable, "-m", "ensurepip"]]
        steps += [[sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]]
    steps[-1] += ["--no-deps", "--no-binary", BINDING, f"{BINDING}=={version}"]
    flags = f'CMAKE_ARGS="-DGGML_{backend.upper()}=on"' if backend else ""
    if os.name == "nt":  # For PowerShell.
        lines = [f"& {subprocess.list2cmdline(each)}" for each in steps]
        return "; ".join([f"$env:{flags}", *lines] if flags else lines)
    *first, last = map(shlex.join, steps)
    return " && ".join([*first, f"{flags} {last}".strip()])


def _ask_nvidia_smi() -> list[Gpu]:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        return [Gpu("NVIDIA", name.strip()) for name in names.stdout.strip().splitlines()]
    return []


def _on_pci_bus() -> list[Gpu]:
    """This finds a card that has no driver, too."""
    gpus = []
    for device in sorted(PCI_DEVICES.glob("*")):
        with suppress(OSError):
            vendor = _PCI_VENDORS.get((device / "vendor").read_text().strip())
            if vendor and (device / "class").read_text().startswith(_DISPLAY_CLASS):
                gpus.append(Gpu(vendor, f"{vendor} GPU at {device.name}"))
    return gpus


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
    home, gpus = paths.find_home(), find_gpus()
    report = Report(_versions(), str(home), _free_disk(home), [each.name for each in gpus])
    binding = report.versions[BINDING]
    try:
        with clients.private(offline=True) as client:
            status = client.status()
    except stoker.WorkerUnavailableError as error:
        said = error.details.get("log", [])[-1:]
        text = " ".join([error.message.splitlines()[0], *said])
        backend = REMEDIES[gpus[0].vendor].backends[0] if gpus else None
        native = any(sign in text for sign in ("llama", "ggml", "shared", "signal"))
        cure = build_command(binding, backend) if native else None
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


def unused_gpu(gpu: Gpu, built_with: list[str], binding: str) -> Finding:
    remedy = REMEDIES[gpu.vendor]
    # Most of Intel's are built into the processor, and no faster than it.
    level: Literal["problem", "note"] = "note" if gpu.vendor == "Intel" else "problem"
    if able := [each for each in remedy.backends if each in built_with]:
        text = (
            f"llama.cpp is built for {able[0]}, but does not find the {gpu.name}. Check its driver,"
            " and that no variable such as CUDA_VISIBLE_DEVICES hides it."
        )
        return Finding(level, text, {"cuda": "nvidia-smi", "vulkan": "vulkaninfo"}.get(able[0]))
    text = f"This build of llama.cpp cannot use the {gpu.name}. With {remedy.needs}, rebuild it:"
    return Finding(level, text, build_command(binding, remedy.backends[0]))


def _check_running(report: Report) -> Iterator[Finding]:
    try:
        if client := clients.running():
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
        return versions | {BINDING: metadata.version(BINDING)}
    except metadata.PackageNotFoundError:
        pin = next(each for each in metadata.requires("stoker") or [] if BINDING in each)
        return versions | {BINDING: pin.partition("==")[2]}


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
