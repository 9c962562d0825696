"""`stoker doctor`: reports what this installation can do, what is wrong, and how to fix it.

It detects the machine's GPUs without llama.cpp, so it can tell when the build cannot use one.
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
from stoker.cli import clients, options, terminal
from stoker.cli.terminal import ExitCode, format_bytes
from stoker.config import paths

_BINDING = "llama-cpp-python"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_PCI_DISPLAY_CLASS = "0x03"


class Gpu(NamedTuple):
    """A GPU that the operating system reports."""

    vendor: str
    name: str


class _VendorSupport(NamedTuple):
    """The llama.cpp backends for a vendor's GPUs, best first, and the best one's prerequisites."""

    backends: tuple[str, ...]
    prerequisites: str


_VENDORS = {
    "NVIDIA": _VendorSupport(("cuda", "vulkan"), "NVIDIA's driver and the CUDA toolkit"),
    "Apple": _VendorSupport(("metal",), "Xcode's command line tools"),
    "AMD": _VendorSupport(("vulkan", "hip"), "a Vulkan driver and the Vulkan SDK"),
    "Intel": _VendorSupport(("vulkan", "sycl"), "a Vulkan driver and the Vulkan SDK"),
}
"""The vendors whose GPUs are likely to be fastest come first."""


class Finding(msgspec.Struct):
    """A problem or a note, with a shell command that fixes or diagnoses it if there is one."""

    level: Literal["problem", "note"]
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
    """Start a new worker, because a running one may predate the build or be on another machine."""
    home, gpus = paths.find_home(), find_gpus()
    report = DoctorReport(_versions(), str(home), _free_disk(home), [gpu.name for gpu in gpus])
    binding_version = report.versions[_BINDING]
    try:
        with clients.spawn_private(offline=True) as client:
            status = client.status()
    except stoker.WorkerUnavailableError as error:
        last_log_line = error.details.get("log", [])[-1:]
        text = " ".join([error.message.splitlines()[0], *last_log_line])
        backend = _VENDORS[gpus[0].vendor].backends[0] if gpus else None
        is_native_fault = any(word in text for word in ("llama", "ggml", "shared", "signal"))
        fix = _rebuild_command(binding_version, backend) if is_native_fault else None
        report.findings.append(Finding("problem", text, fix))
    except stoker.StokerError as error:
        report.findings.append(Finding("problem", error.message))
    else:
        report.gpu_backends, report.device = status.gpu_backends, status.device
        report.memory_budget = status.memory_budget
        if gpus and status.device == "CPU":
            finding = explain_unused_gpu(gpus[0], status.gpu_backends, binding_version)
            report.findings.append(finding)
    report.findings += _check_running_worker(report)
    return report


def explain_unused_gpu(gpu: Gpu, built_backends: list[str], binding_version: str) -> Finding:
    support = _VENDORS[gpu.vendor]
    # Most Intel GPUs are integrated, and no faster than the CPU.
    level: Literal["problem", "note"] = "note" if gpu.vendor == "Intel" else "problem"
    if backend := next((name for name in support.backends if name in built_backends), None):
        text = (
            f"llama.cpp is built for {backend}, but does not find the {gpu.name}. Check its driver,"
            " and that no variable such as CUDA_VISIBLE_DEVICES hides it."
        )
        return Finding(level, text, {"cuda": "nvidia-smi", "vulkan": "vulkaninfo"}.get(backend))
    text = (
        f"This build of llama.cpp cannot use the {gpu.name}."
        f" Install {support.prerequisites}, and rebuild it:"
    )
    return Finding(level, text, _rebuild_command(binding_version, support.backends[0]))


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


def _versions() -> dict[str, str]:
    """If the binding is not installed, give the version that Stoker pins, for the rebuild."""
    from importlib import metadata

    versions = {"stoker": metadata.version("stoker"), "python": platform.python_version()}
    try:
        return versions | {_BINDING: metadata.version(_BINDING)}
    except metadata.PackageNotFoundError:
        pin = next(line for line in metadata.requires("stoker") or [] if _BINDING in line)
        return versions | {_BINDING: pin.partition("==")[2]}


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


def _rebuild_command(version: str, backend: str | None) -> str:
    """Return the shell command that rebuilds llama.cpp in this environment.

    It disables the installer's cache, which would otherwise supply the old build again.
    """
    if shutil.which("uv") and not find_spec("pip"):
        steps = [["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]]
    else:
        steps = [] if find_spec("pip") else [[sys.executable, "-m", "ensurepip"]]
        steps += [[sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]]
    steps[-1] += ["--no-deps", "--no-binary", _BINDING, f"{_BINDING}=={version}"]
    flags = f'CMAKE_ARGS="-DGGML_{backend.upper()}=on"' if backend else ""
    if os.name == "nt":  # Use PowerShell's syntax.
        lines = [f"& {subprocess.list2cmdline(step)}" for step in steps]
        return "; ".join([f"$env:{flags}", *lines] if flags else lines)
    *preparation, install = map(shlex.join, steps)
    return " && ".join([*preparation, f"{flags} {install}".strip()])


def find_gpus(pci_devices: Path = _PCI_DEVICES) -> list[Gpu]:
    """List the machine's GPUs, with the one that is likely to be fastest first."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [Gpu("Apple", "Apple silicon")]
    nvidia = _nvidia_smi_gpus()
    others = [gpu for gpu in _pci_gpus(pci_devices) if not (nvidia and gpu.vendor == "NVIDIA")]
    return sorted(nvidia + others, key=lambda gpu: list(_VENDORS).index(gpu.vendor))


def _nvidia_smi_gpus() -> list[Gpu]:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        return [Gpu("NVIDIA", name.strip()) for name in names.stdout.strip().splitlines()]
    return []


def _pci_gpus(pci_devices: Path) -> list[Gpu]:
    """Scan Linux's list of PCI devices, which also shows a card that has no driver."""
    gpus = []
    for device in sorted(pci_devices.glob("*")):
        with suppress(OSError):
            vendor = _PCI_VENDORS.get((device / "vendor").read_text().strip())
            if vendor and (device / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                gpus.append(Gpu(vendor, f"{vendor} GPU at {device.name}"))
    return gpus
