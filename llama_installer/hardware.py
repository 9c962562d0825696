"""Works out which backends, prebuilt wheels and compilers suit this machine.

The wheels' requirements come from the workflows in the binding's `.github` folder. Check them
again when the pinned release changes.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llama_installer.uv import InstallError
from stoker_protocol.gpus import Gpu, find_system_gpus, find_tool, run_tool

GGML_NAMES = {"cuda": "cuda", "rocm": "hip", "metal": "metal", "vulkan": "vulkan"}
"""ggml's name for each GPU backend, which its CMake option and its library's file name use."""

_VENDOR_BACKENDS = {
    "NVIDIA": ("cuda", "vulkan"),
    "Apple": ("metal",),
    "AMD": ("rocm", "vulkan"),
    "Intel": ("vulkan",),
}
_CUDA_WHEELS = [(13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8)]
# The lowest and highest compute capability, by CUDA's major version. The wheels for 12 and 13
# include PTX, which the driver compiles for any newer GPU.
_COMPUTE_CAPABILITIES = {11: (6.0, 8.9), 12: (6.0, float("inf")), 13: (7.5, float("inf"))}
_ROCM_WHEEL = "rocm72"
_ROCM_TARGETS = {
    f"gfx{number}" for number in (908, "90a", 942, 1030, 1100, 1101, 1102, 1150, 1151, 1200, 1201)
}


class Toolchain(NamedTuple):
    """What a build for one backend adds to CMake's flags and to the environment."""

    cmake_flags: list[str]
    variables: dict[str, str]
    target: str = ""
    """Describes the GPU compiler and the GPUs. A build is reused only while this is the same."""


def backends_for(gpus: list[Gpu]) -> list[str]:
    """List the backends to try, best first. The last is the CPU."""
    names = [name for gpu in gpus if not gpu.is_slow for name in _VENDOR_BACKENDS[gpu.vendor]]
    return [*sorted(set(names), key=list(GGML_NAMES).index), "cpu"]


def wheel_variants(backend: str) -> list[str]:
    """Name the folders of the wheel index whose wheels suit the GPU and its driver, best first."""
    if backend == "cuda":
        return _cuda_variants()
    if backend == "rocm":
        if not _ROCM_TARGETS.intersection(targets := _amd_targets()):
            raise InstallError(f"the ROCm wheel has no code for {', '.join(targets)}")
        return [_ROCM_WHEEL]
    return [backend]


def _cuda_variants() -> list[str]:
    driver, capabilities = _driver_cuda_version(), _compute_capabilities()
    variants = []
    for major, minor in _CUDA_WHEELS:
        lowest, highest = _COMPUTE_CAPABILITIES[major]
        if (major, minor) <= driver and all(lowest <= each <= highest for each in capabilities):
            variants.append(f"cu{major}{minor}")
    if not variants:
        raise InstallError(
            f"none is built for a CUDA {driver[0]}.{driver[1]} driver"
            f" and compute capability {', '.join(map(str, capabilities)) or 'unknown'}"
        )
    return variants


def _driver_cuda_version() -> tuple[int, int]:
    if found := re.search(r"CUDA (?:UMD )?Version\s*: (\d+)\.(\d+)", run_tool("nvidia-smi")):
        return int(found[1]), int(found[2])
    raise InstallError("nvidia-smi reports no working driver")


def _compute_capabilities() -> list[float]:
    output = run_tool("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({float(each) for each in re.findall(r"\d+\.\d+", output)})


def _amd_targets() -> list[str]:
    if targets := re.findall(r"^\s*Name:\s+(gfx\w+)\s*$", run_tool("rocminfo"), re.MULTILINE):
        return sorted(set(targets))
    raise InstallError("ROCm is not installed, or its rocminfo lists no GPU")


def toolchain(backend: str | None) -> Toolchain:
    """Find the GPU compiler that a backend needs. None leaves the backend to CMAKE_ARGS."""
    if backend is None:
        versions = [run_tool(tool, "--version") for tool in ("nvcc", "hipconfig")]
        return Toolchain([], {}, f"{versions} {find_system_gpus()}")
    flags = [f"-DGGML_{GGML_NAMES[backend].upper()}=ON"] if backend in GGML_NAMES else []
    if backend == "cuda":
        driver_major, _ = _driver_cuda_version()
        nvcc = os.environ.get("CUDACXX") or _require("nvcc", "the CUDA toolkit")
        release = re.search(r"release (\d+)", version := run_tool(nvcc, "--version"))
        if release and int(release[1]) > driver_major:
            raise InstallError(f"{nvcc} is for CUDA {release[1]}, which is newer than the driver")
        return Toolchain(flags, {"CUDACXX": nvcc}, f"{version} {_compute_capabilities()}")
    if backend == "rocm":
        _require("hipconfig", "ROCm's HIP SDK")
        compiler = os.environ.get("HIPCXX") or f"{run_tool('hipconfig', '-l')}/clang"
        variables = {"HIPCXX": compiler, "HIP_PATH": run_tool("hipconfig", "-R")}
        # With no GPU_TARGETS, CMake builds for the GPUs that the machine has.
        target = f"{run_tool('hipconfig', '--version')} {_amd_targets()}"
        return Toolchain(flags, variables, target)
    if backend == "vulkan":
        _require("glslc", "the Vulkan SDK")
    return Toolchain(flags, {})


def _require(tool: str, package: str) -> str:
    if path := find_tool(tool):
        return path
    raise InstallError(f"{tool} is not found. It is part of {package}")


def cpu_features() -> set[str]:
    """The CPU's instruction set extensions, as Linux names them. Other systems give none."""
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        if line := re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE):
            return set(line[1].split())
    return set()
