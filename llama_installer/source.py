"""Fetches and compiles the binding's locked source. Both results are cached for all clones.

uv's own cache of builds is not used, because its key leaves out CMAKE_ARGS and the hardware.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from llama_installer import uv
from llama_installer.hardware import Toolchain, cpu_features
from llama_installer.uv import InstallError
from stoker_protocol.gpus import BINDING

_CMAKE_SETTINGS = Path(__file__).with_name("llama_cpp.cmake")
_COMPILER_VARIABLES = ("CMAKE_ARGS", "CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDAARCHS")


def llama_cpp_folder() -> Path:
    """Return the llama.cpp source that the binding vendors, fetching it on the first call."""
    return _fetch() / "vendor" / "llama.cpp"


def _cache_folder() -> Path:
    locked = uv.locked_binding()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "stoker-install" / f"{locked.version}-{locked.hash[-8:]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _fetch() -> Path:
    if not (source := _cache_folder() / "source").exists():
        locked = uv.locked_binding()
        print(f"  Fetching the source from {locked.url}", file=sys.stderr)
        with TemporaryDirectory(dir=source.parent) as scratch:
            # uv has no download command. A dry run downloads the archive, checks its hash, and
            # unpacks it in the cache to read its metadata.
            dry_run = ["--dry-run", "--require-hashes", "--cache-dir", f"{scratch}/cache"]
            dry_run += ["--target", f"{scratch}/target"]  # Otherwise an installed binding counts.
            requirement = f"{BINDING} @ {locked.url} --hash={locked.hash}"
            uv.pip_install(*dry_run, "--requirements", "-", stdin=requirement)
            unpacked = min(Path(scratch).rglob("PKG-INFO"), key=lambda path: len(path.parts))
            _move_into_cache(unpacked.parent, source)
    return source


def _move_into_cache(folder: Path, destination: Path) -> None:
    """A rename is atomic, so an interrupted run leaves no partial entry."""
    try:
        folder.rename(destination)
    except OSError:
        if not destination.exists():  # Otherwise, another process has just made the same entry.
            raise


def compile_wheel(toolchain: Toolchain) -> Path:
    """Return a folder that holds the binding's wheel, compiled for this machine."""
    environment = os.environ | toolchain.variables
    inputs = [toolchain, _CMAKE_SETTINGS.read_text(), [*map(environment.get, _COMPILER_VARIABLES)]]
    inputs += [sys.platform, platform.machine(), platform.libc_ver(), sorted(cpu_features())]
    folder = _cache_folder() / f"build-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    if folder.exists():
        print(f"  Reusing the build in {folder}.")
        return folder
    log = folder.with_suffix(".log")
    print(f"  Compiling, once per machine. This takes minutes. The log is {log}.")
    with TemporaryDirectory(dir=folder.parent) as scratch:
        # A build leaves its libraries in the source tree, and the next build would pack them.
        source = shutil.copytree(_fetch(), Path(scratch, "source"), symlinks=True)
        include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_CMAKE_SETTINGS}"
        command = [uv.executable(), "build", "--wheel", "--python", sys.executable, str(source)]
        command += ["--out-dir", str(built := Path(scratch, "wheel"))]
        command += [f"--config-setting=cmake.args={';'.join([include, *toolchain.cmake_flags])}"]
        _run_build(command, environment, log)
        _move_into_cache(built, folder)
    return folder


def _run_build(command: list[str], environment: dict[str, str], log: Path) -> None:
    """Write the build's output to the log, and show Ninja's progress in its place."""
    started, first_error, shown_tenths = time.monotonic(), "", 0
    with (
        log.open("wb", buffering=0) as file,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as build,
    ):
        for line in build.stdout or ():
            file.write(line)
            if step := re.match(rb"\[(\d+)/(\d+)\]", line):
                done, total = map(int, step.groups())
                if (tenths := 10 * done // total) > shown_tenths:
                    shown_tenths = tenths
                    print(f"    {done} of {total} steps, {time.monotonic() - started:.0f} s")
            elif not first_error and re.search(rb"CMake Error|error:", line):
                first_error = line.decode(errors="replace").strip()
    if build.returncode:
        raise InstallError(f"the build failed ({first_error or 'no error message'}). See {log}")
