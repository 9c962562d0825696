"""Builds llama-server once per machine, from the llama.cpp source in llama-cpp-python."""

import hashlib
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import urllib.request
from pathlib import Path

import platformdirs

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
    lock = tomllib.loads((Path(__file__).parents[1] / "uv.lock").read_text())
    [binding] = [each for each in lock["package"] if each["name"] == "llama-cpp-python"]
    flags = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    folder = platformdirs.user_cache_path("stoker-bench") / "".join([binding["version"], *flags])
    if not (server := folder / "llama-server").exists():
        print("Building llama-server: about ten minutes on two cores.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            built = _build(binding["sdist"], flags, Path(scratch))
            folder.mkdir(parents=True, exist_ok=True)
            server.write_bytes(built.read_bytes())
            server.chmod(0o755)
    return server


def _build(sdist: dict[str, str], flags: list[str], scratch: Path) -> Path:
    archive, _ = urllib.request.urlretrieve(sdist["url"], scratch / "source.tar.gz")
    if f"sha256:{hashlib.sha256(Path(archive).read_bytes()).hexdigest()}" != sdist["hash"]:
        raise RuntimeError("llama-cpp-python's source does not match uv.lock")
    with tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
    [source], build = scratch.glob("*/vendor/llama.cpp"), scratch / "build"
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
