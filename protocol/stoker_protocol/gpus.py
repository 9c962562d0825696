"""Finds the machine's GPUs without llama.cpp, and says how to get a build that can use them.

The worker, `stoker doctor` and `make install` share this module. It imports only the standard
library.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

BINDING = "llama-cpp-python"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_PCI_DISPLAY_CLASS = "0x03"
_INTEL_INTEGRATED_ADDRESS = "0000:00:02."
_TOOLKITS = {"CUDA_HOME": "/usr/local/cuda", "ROCM_PATH": "/opt/rocm", "VULKAN_SDK": ""}


class _VendorSupport(NamedTuple):
    """The ggml backends for a vendor's GPUs, and what it takes to compile the first of them."""

    backends: tuple[str, ...]
    prerequisites: str


_VENDORS = {
    "NVIDIA": _VendorSupport(("cuda", "vulkan"), "NVIDIA's driver and the CUDA toolkit"),
    "Apple": _VendorSupport(("metal",), "Xcode's command line tools"),
    "AMD": _VendorSupport(("vulkan", "hip"), "a Vulkan driver and the Vulkan SDK"),
    "Intel": _VendorSupport(("vulkan", "sycl"), "a Vulkan driver and the Vulkan SDK"),
}
"""The vendors whose GPUs are likely to be fastest come first."""


class Gpu(NamedTuple):
    """A GPU that the operating system reports."""

    vendor: str
    name: str
    is_slow: bool = False
    """True of Intel's integrated GPUs, which are seldom faster than the CPU."""

    def usable_backend(self, built_backends: list[str]) -> str | None:
        """Return the one of a build's ggml backends that supports this GPU, if there is one."""
        backends = _VENDORS[self.vendor].backends
        return next((name for name in backends if name in built_backends), None)


def find_system_gpus(pci_devices: Path = _PCI_DEVICES) -> list[Gpu]:
    """List the GPUs, with the one that is likely to be fastest first. This can take a second."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [Gpu("Apple", "Apple silicon")]
    nvidia_names = run_tool("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
    amd_names = re.findall(r"Name: +gfx.*?Marketing Name: *([^\n]*)", run_tool("rocminfo"), re.S)
    gpus = [Gpu("NVIDIA", name.strip()) for name in nvidia_names]
    gpus += [Gpu("AMD", name.strip() or "AMD GPU") for name in amd_names]
    named_vendors = {gpu.vendor for gpu in gpus}
    gpus += [gpu for gpu in _pci_gpus(pci_devices) if gpu.vendor not in named_vendors]
    return sorted(gpus, key=lambda gpu: (list(_VENDORS).index(gpu.vendor), gpu.is_slow))


def _pci_gpus(pci_devices: Path) -> list[Gpu]:
    """Scan Linux's list of PCI devices, which also shows a card that has no driver."""
    gpus = []
    for device in sorted(pci_devices.glob("*")):
        with suppress(OSError):
            vendor = _PCI_VENDORS.get((device / "vendor").read_text().strip())
            if vendor and (device / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                is_slow = vendor == "Intel" and device.name.startswith(_INTEL_INTEGRATED_ADDRESS)
                gpus.append(Gpu(vendor, f"{vendor} GPU at {device.name}", is_slow))
    return gpus


def find_tool(name: str) -> str | None:
    """Look on PATH, and then in the GPU toolkits' folders, which are often not on it."""
    toolkits = (os.environ.get(variable, default) for variable, default in _TOOLKITS.items())
    folders = [*os.get_exec_path(), *(os.path.join(each, "bin") for each in toolkits if each)]
    return shutil.which(name, path=os.pathsep.join(folders))


def run_tool(name: str, *arguments: str) -> str:
    """Return a GPU tool's output, or an empty string if it is missing or fails."""
    if path := find_tool(name):
        with suppress(OSError, subprocess.SubprocessError):
            output = subprocess.check_output(
                [path, *arguments], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=20
            )
            return output.decode(errors="replace").strip()
    return ""


def explain_missing_backend(gpu: Gpu) -> str:
    """Say that the build cannot use a GPU, in words that lead up to `reinstall_command`."""
    problem = f"This build of llama.cpp cannot use the {gpu.name}."
    if _clone_with_installer():
        return f"{problem} To install one that can, run:"
    return f"{problem} Install {_VENDORS[gpu.vendor].prerequisites}, and rebuild it:"


def reinstall_command(binding_version: str, gpu: Gpu | None) -> str:
    """Return the shell command that replaces llama.cpp in this environment with a build for `gpu`.

    A pip command disables the cache, which would otherwise supply the old build again.
    """
    if clone := _clone_with_installer():
        backend = "vulkan" if gpu and gpu.is_slow else "auto"
        return shlex.join(["make", "-C", str(clone), "install", f"LLAMA_BACKEND={backend}"])
    if shutil.which("uv") and not find_spec("pip"):
        steps = [["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]]
    else:
        steps = [] if find_spec("pip") else [[sys.executable, "-m", "ensurepip"]]
        steps += [[sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]]
    steps[-1] += ["--no-deps", "--no-binary", BINDING, f"{BINDING}=={binding_version}"]
    flags = f'CMAKE_ARGS="-DGGML_{_VENDORS[gpu.vendor].backends[0].upper()}=on"' if gpu else ""
    if os.name == "nt":  # Use PowerShell's syntax.
        lines = [f"& {subprocess.list2cmdline(step)}" for step in steps]
        return "; ".join([f"$env:{flags}", *lines] if flags else lines)
    *preparation, install = map(shlex.join, steps)
    return " && ".join([*preparation, f"{flags} {install}".strip()])


def _clone_with_installer() -> Path | None:
    """Return the clone of Stoker whose `make install` built this environment, if one did."""
    venv = Path(sys.prefix)
    is_managed = venv.name == ".venv" and (venv.parent / "llama_installer").is_dir()
    return venv.parent if is_managed and os.name != "nt" else None
