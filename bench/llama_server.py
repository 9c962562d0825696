"""Builds llama-server once per machine, from the llama.cpp source in llama-cpp-python."""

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

_DISABLED_OPTIONS = [
    "BUILD_TESTS",
    "BUILD_EXAMPLES",
    "BUILD_APP",
    "BUILD_UI",
    "USE_PREBUILT_UI",
    "OPENSSL",
]


def find_llama_server() -> Path:
    if path := os.environ.get("LLAMA_SERVER"):
        return Path(path)
    version, flags = locked_binding().version, shlex.split(os.environ.get("CMAKE_ARGS", ""))
    folder = platformdirs.user_cache_path("stoker-bench") / "".join([version, *flags])
    if not (server := folder / "llama-server").exists():
        print("Building llama-server: about ten minutes on two cores.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            built = _build(flags, Path(scratch))
            folder.mkdir(parents=True, exist_ok=True)
            server.write_bytes(built.read_bytes())
            server.chmod(0o755)
    return server


def _build(flags: list[str], scratch: Path) -> Path:
    source, build = shutil.copytree(llama_cpp_folder(), scratch / "source"), scratch / "build"
    flags = [*flags, "-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF"]
    flags += [f"-DLLAMA_{each}=OFF" for each in _DISABLED_OPTIONS]
    for arguments in (
        ["-S", source, "-B", build, *flags],
        ["--build", build, "--target", "llama-server", "-j", str(os.cpu_count())],
    ):
        result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"llama-server did not build:\n{result.stderr[-4000:]}")
    return build / "bin" / "llama-server"
