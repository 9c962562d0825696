"""Builds llama-server and llama-bench once per machine, from the binding's llama.cpp source."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from llama_installer.source import llama_cpp_folder
from llama_installer.uv import locked_binding

_PROGRAMS = ("llama-server", "llama-bench")
_DISABLED_OPTIONS = [
    "BUILD_TESTS",
    "BUILD_EXAMPLES",
    "BUILD_APP",
    "BUILD_UI",
    "USE_PREBUILT_UI",
    "OPENSSL",
]


def find_program(name: str) -> Path:
    """Both programs are in the folder of `LLAMA_SERVER`, if that is set."""
    if path := os.environ.get("LLAMA_SERVER"):
        return Path(path) if name == "llama-server" else Path(path).with_name(name)
    version, flags = locked_binding().version, shlex.split(os.environ.get("CMAKE_ARGS", ""))
    folder = platformdirs.user_cache_path("stoker-bench") / "".join([version, *flags])
    if not (folder / name).exists():
        print("Building llama-server: about ten minutes on two cores.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            built = _build(flags, Path(scratch))
            folder.mkdir(parents=True, exist_ok=True)
            for program in _PROGRAMS:
                shutil.copy(built / program, folder)
    return folder / name


def _build(flags: list[str], scratch: Path) -> Path:
    source, build = shutil.copytree(llama_cpp_folder(), scratch / "source"), scratch / "build"
    flags = [*flags, "-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF"]
    flags += [f"-DLLAMA_{each}=OFF" for each in _DISABLED_OPTIONS]
    for arguments in (
        ["-S", source, "-B", build, *flags],
        ["--build", build, "--target", *_PROGRAMS, "-j", str(os.cpu_count())],
    ):
        result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"llama-server did not build:\n{result.stderr[-4000:]}")
    return build / "bin"
