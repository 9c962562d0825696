"""Finds the binding's prebuilt wheels, tests a wheel on this machine, and installs it."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread
from typing import NamedTuple

from llama_installer import uv
from llama_installer.hardware import GGML_NAMES, cpu_features
from llama_installer.uv import InstallError
from stoker_protocol.gpus import BINDING

SITE_PACKAGES = Path(sysconfig.get_path("platlib"))
_INDEX_SECONDS = 5
_PROBE_SECONDS = 600  # The driver may first have to compile the kernels for a new GPU.
# The x86 extensions that ggml reports being built with, and Linux's names for them.
_CPU_FLAGS = {
    name: name.lower()
    for name in ("AVX", "AVX2", "AVX_VNNI", "AVX512_VNNI", "AVX512_BF16", "AMX_INT8", "BMI2", "FMA")
} | {"AVX512": "avx512f", "AVX512_VBMI": "avx512vbmi", "F16C": "f16c"}
# The CUDA wheels leave out these libraries, which a machine with only a driver does not have.
_CUDA_LIBRARY = r"lib(?:cudart|cublas|cublasLt)\.so\.(1[123])(?:\.0)?"
_CUDA_RUNTIME_PACKAGES = {
    "11": ["nvidia-cuda-runtime-cu11", "nvidia-cublas-cu11"],
    "12": ["nvidia-cuda-runtime-cu12", "nvidia-cublas-cu12"],
    "13": ["nvidia-cuda-runtime==13.*", "nvidia-cublas==13.*"],
}


class WheelIndex:
    """The binding maker's index, or a mirror of it. It has one folder for each variant."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._failure = ""

    def find(self, variants: list[str]) -> str:
        """Return the URL of the first variant's page that lists the pinned release."""
        version = uv.locked_binding().version
        for variant in variants:
            if f"llama_cpp_python-{version}-" in self._read(page := self._page(variant)):
                return page
        raise InstallError(f"{self._url} has no {version} wheel for {', '.join(variants)}")

    def _page(self, variant: str) -> str:
        return f"{self._url}/{variant}/{BINDING}/"

    def _read(self, page: str) -> str:
        """A thread makes the request, because a socket's timeout does not cover the DNS lookup."""
        if not self._failure:
            results: SimpleQueue[str | Exception] = SimpleQueue()
            Thread(target=lambda: results.put(_download(page)), daemon=True).start()
            try:
                result = results.get(timeout=_INDEX_SECONDS)
            except Empty:
                result = TimeoutError(f"no answer in {_INDEX_SECONDS} s")
            if isinstance(result, str):
                return result
            self._failure = f"{self._url} cannot be reached ({getattr(result, 'reason', result)})"
        raise InstallError(self._failure)


def _download(url: str) -> str | Exception:
    try:
        with urllib.request.urlopen(url) as response:
            return str(response.read(), errors="replace")
    except urllib.error.HTTPError as error:
        return "" if error.code == 404 else error
    except (OSError, ValueError, http.client.HTTPException) as error:
        return error


class ProbeReport(NamedTuple):
    """What probe.py prints about a build that works."""

    gpus: list[str]
    features: list[str]
    libraries: list[str]

    @property
    def backend(self) -> str:
        files = " ".join(self.libraries)
        return next((name for name, ggml in GGML_NAMES.items() if f"ggml-{ggml}" in files), "cpu")


def probe(folder: Path, backend: str | None) -> ProbeReport:
    """Check that the binding in `folder` computes, and that a GPU backend finds a GPU."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("probe.py")],
            env=os.environ | {"PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InstallError(f"it did not load in {_PROBE_SECONDS} s") from None
    last_line = result.stderr.strip().rpartition("\n")[2]
    if result.returncode == -signal.SIGILL:
        raise InstallError("it uses instructions that this CPU lacks")
    if result.returncode:
        raise InstallError(f"it does not run ({last_line or f'exit status {result.returncode}'})")
    report = ProbeReport(**json.loads(result.stdout.splitlines()[-1]))
    # The CUDA wheels are tuned to the CPU that built them, and one multiplication does not reach
    # every instruction.
    needed = {_CPU_FLAGS[name] for name in report.features if name in _CPU_FLAGS}
    if (present := cpu_features()) and (missing := needed - present):
        raise InstallError(f"it uses {', '.join(sorted(missing))}, which this CPU lacks")
    if backend in GGML_NAMES and not report.gpus:
        raise InstallError(f"it finds no GPU{last_line and f' ({last_line})'}")
    return report


def install_if_it_works(location: str, backend: str | None) -> ProbeReport:
    """Probe a wheel in a scratch folder first, so that a bad one never replaces a good one."""
    with TemporaryDirectory(dir=sys.prefix) as scratch:
        _install_from(location, "--target", scratch)
        try:
            report, cuda_libraries = probe(Path(scratch), backend), []
        except InstallError as error:
            if not (missing := re.search(f"{_CUDA_LIBRARY}: cannot open", str(error))):
                raise
            cuda_libraries = _install_cuda_runtime(missing[1])
            _link_cuda_libraries(cuda_libraries, Path(scratch))
            report = probe(Path(scratch), backend)
    install(location)
    _link_cuda_libraries(cuda_libraries, SITE_PACKAGES)
    return report


def install(location: str) -> None:
    """Install the pinned release from a page or a folder of wheels, in place of any other."""
    for library in SITE_PACKAGES.glob("llama_cpp*/**/libcu*"):
        if library.is_symlink():  # uv removes only the files that it installed.
            library.unlink()
    _install_from(location, "--reinstall")


def _install_from(location: str, *options: str) -> None:
    requirement = f"{BINDING}=={uv.locked_binding().version}"
    uv.pip_install("--no-index", "--no-build", "--find-links", location, *options, requirement)


def _install_cuda_runtime(major: str) -> list[Path]:
    packages = _CUDA_RUNTIME_PACKAGES[major]
    print(f"  The CUDA {major} libraries are not installed. Fetching {' and '.join(packages)}.")
    uv.pip_install(*packages)
    libraries = SITE_PACKAGES.glob(f"nvidia/*/lib/*.so.{major}*")
    return [path for path in libraries if re.fullmatch(_CUDA_LIBRARY, path.name)]


def _link_cuda_libraries(libraries: list[Path], site_packages: Path) -> None:
    """ggml's CUDA library looks for its dependencies in its own folder."""
    for user in list(site_packages.glob("llama_cpp*/**/libggml-cuda*")):
        for library in libraries:
            with suppress(FileExistsError):
                user.with_name(library.name).symlink_to(os.path.relpath(library, user.parent))
