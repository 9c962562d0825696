"""The GPUs that this machine has, whatever llama.cpp can see, and how to build for each."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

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
