"""Chooses a build of the binding for this machine, installs it, and remembers the choice."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llama_installer import hardware, source, uv, wheels
from llama_installer.uv import InstallError
from llama_installer.wheels import SITE_PACKAGES, ProbeReport, WheelIndex
from stoker_protocol.gpus import BINDING, find_system_gpus

_DEFAULT_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_RECORD = Path(sys.prefix, "llama-cpp-choice.json")
_GPU_OPTION = r"GGML_(CUDA|HIP|METAL|VULKAN|SYCL|MUSA|CANN|OPENCL|OPENVINO|WEBGPU)(:BOOL)?="


class BuildChoice(NamedTuple):
    """What the user asked for. The defaults leave everything to detection."""

    backend: str = "auto"
    build: str = "auto"
    cmake_args: str = ""


def main() -> None:
    asked = _choice_from_environment()
    previous, recorded_fingerprint = _read_record()
    choice, fingerprint = asked or previous, _installed_fingerprint()
    is_recorded = fingerprint is not None and fingerprint == recorded_fingerprint
    detect_again = os.environ.get("LLAMA_BACKEND") == "auto"
    if is_recorded and choice == previous and not detect_again:
        return
    # A build that the user installed by hand is kept if it uses a GPU, whatever its backend.
    is_by_hand = fingerprint is not None and not is_recorded and not asked
    if is_by_hand and (report := _probe_installed()) and report.gpus:
        print(f"Keeping the installed {BINDING}, which runs on {', '.join(report.gpus)}.")
    else:
        is_plain = choice.build == "auto" and not previous.cmake_args
        _install(choice, _probe_installed() if fingerprint and is_plain else None)
    _RECORD.write_text(json.dumps({"choice": choice, "fingerprint": _installed_fingerprint()}))


def _choice_from_environment() -> BuildChoice | None:
    backend = _variable("LLAMA_BACKEND", ["auto", *hardware.GGML_NAMES, "cpu"])
    build = _variable("LLAMA_BUILD", ["auto", "wheel", "source"])
    if cmake_args := os.environ.get("CMAKE_ARGS", "").strip():
        if build == "wheel":
            sys.exit("error: CMAKE_ARGS cannot apply to a prebuilt wheel (LLAMA_BUILD=wheel).")
        build = "source"
    if not (backend or build):
        return None
    return BuildChoice(backend or "auto", build or "auto", cmake_args)


def _variable(name: str, values: Sequence[str]) -> str:
    if (value := os.environ.get(name, "")) and value not in values:
        sys.exit(f"error: {name} is {value!r}. It must be one of: {', '.join(values)}.")
    return value


def _read_record() -> tuple[BuildChoice, str | None]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_RECORD.read_text())
        return BuildChoice(*record["choice"]), record["fingerprint"]
    return BuildChoice(), None


def _installed_fingerprint() -> str | None:
    """Identify the installed build of the pinned release, by the list of its files' hashes."""
    listing = SITE_PACKAGES / f"llama_cpp_python-{uv.locked_binding().version}.dist-info/RECORD"
    return hashlib.sha256(listing.read_bytes()).hexdigest() if listing.exists() else None


def _probe_installed() -> ProbeReport | None:
    with suppress(InstallError):
        return wheels.probe(SITE_PACKAGES, None)
    return None


def _install(choice: BuildChoice, installed: ProbeReport | None) -> None:
    """Try each backend in turn: the build that is installed, then a wheel, then the source."""
    print(f"Choosing a build of {BINDING} {uv.locked_binding().version}.")
    os.environ["CMAKE_ARGS"] = choice.cmake_args
    index = WheelIndex(os.environ.get("LLAMA_WHEEL_INDEX") or _DEFAULT_INDEX)
    backends = _backends_to_try(choice)
    for backend in backends:
        print(f"{backend or 'CMAKE_ARGS'}:")
        if installed and installed.backend == backend and (installed.gpus or backend == "cpu"):
            _announce("Kept the installed build", installed)
        elif not (
            (backend and choice.build != "source" and _try_wheel(backend, index))
            or (choice.build != "wheel" and _try_source(backend))
        ):
            continue
        if backend != backends[0]:
            retry = "run `make install LLAMA_BACKEND=auto`"
            print(f"To use {backends[0]}, fix what is reported above, and {retry}.")
        return
    sys.exit(f"error: No build of {BINDING} could be installed. See docs/install.md.")


def _backends_to_try(choice: BuildChoice) -> Sequence[str | None]:
    """None stands for whichever backend the user's CMAKE_ARGS selects."""
    if choice.backend != "auto":
        print(f"LLAMA_BACKEND asks for {choice.backend}.")
        return [choice.backend]
    if re.search(_GPU_OPTION, choice.cmake_args):
        return [None]
    gpus = find_system_gpus()
    print(f"Found {', '.join(gpu.name for gpu in gpus) or 'no GPU'}.")
    if gpus and gpus[0].is_slow:
        print(
            "An integrated Intel GPU is seldom faster than the CPU. LLAMA_BACKEND=vulkan uses it."
        )
    return hardware.backends_for(gpus)


def _try_wheel(backend: str, index: WheelIndex) -> bool:
    try:
        page = index.find(hardware.wheel_variants(backend))
        print(f"  Downloading the wheel from {page}")
        _announce("Installed the prebuilt wheel", wheels.install_if_it_works(page, backend))
    except InstallError as error:
        print(f"  No prebuilt wheel: {error}.")
        return False
    return True


def _try_source(backend: str | None) -> bool:
    try:
        folder = str(source.compile_wheel(hardware.toolchain(backend)))
        try:
            _announce("Installed the compiled build", wheels.install_if_it_works(folder, backend))
        except InstallError as error:
            if backend:
                raise
            # A container image, or a cluster's login node, is built where there is no GPU.
            wheels.install(folder)
            print(f"  Installed the compiled build as asked, although {error}.")
    except InstallError as error:
        print(f"  No compiled build: {error}.")
        return False
    return True


def _announce(outcome: str, report: ProbeReport) -> None:
    print(f"  {outcome}. It runs on {', '.join(report.gpus) or 'the CPU'}.")


if __name__ == "__main__":
    main()
