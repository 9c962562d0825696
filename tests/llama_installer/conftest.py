"""A small clone with the real Makefile and installer, a local index, and fake GPU tools."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path
from threading import Thread

import pytest

from llama_installer import uv
from tests import ROOT
from tests.llama_installer import fake_binding
from tests.llama_installer.fake_binding import VERSION

_PROJECT = f"""
[project]
name = "clone"
version = "1"
requires-python = ">=3.11"
dependencies = ["llama-cpp-python=={VERSION}"]
[dependency-groups]
ray = []
"""
_SOURCE_PROJECT = f"""
[project]
name = "llama-cpp-python"
version = "{VERSION}"
[build-system]
requires = []
build-backend = "fake_binding"
backend-path = ["."]
"""


class _IndexHandler(SimpleHTTPRequestHandler):
    """Serves a folder, whose listings are a valid package index, and records each path."""

    def log_request(self, *_):
        self.server.requests.append(self.path)

    def log_message(self, *_):
        pass


class Clone:
    """A project in which `make install` runs for real, with nothing outside this machine."""

    def __init__(self, folder, server):
        self.root, self.served, self.tools = folder / "clone", folder / "served", folder / "tools"
        self.requests, self._build_log = server.requests, folder / "builds"
        self._build_log.touch()
        self.tools.mkdir()
        for tool in ("make", "sh"):
            (self.tools / tool).symlink_to(shutil.which(tool))
        url = f"http://127.0.0.1:{server.server_port}"
        libraries = distribution("llama-cpp-python").locate_file("llama_cpp/lib")
        self.environment = {
            "PATH": str(self.tools),
            "HOME": str(folder),
            "CUDA_HOME": str(folder),
            "ROCM_PATH": str(folder),
            "PYTHONPATH": str(ROOT / "protocol"),
            "UV": uv.executable(),
            "UV_PYTHON": sys.executable,
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": f"{url}/simple",
            "LLAMA_WHEEL_INDEX": f"{url}/whl",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "REAL_LIBLLAMA": str(libraries / "libllama.so"),
            "BUILD_LOG": str(self._build_log),
        }
        self._publish_source(folder / f"llama_cpp_python-{VERSION}")
        shutil.copytree(ROOT / "llama_installer", self.root / "llama_installer")
        shutil.copy(ROOT / "Makefile", self.root)
        (self.root / "pyproject.toml").write_text(_PROJECT)
        self.run(uv.executable(), "lock")

    def _publish_source(self, source):
        (source / "vendor/llama.cpp").mkdir(parents=True)
        (source / "vendor/llama.cpp/README").write_text("llama.cpp")
        (source / "pyproject.toml").write_text(_SOURCE_PROJECT)
        (source / "PKG-INFO").write_text(
            f"Metadata-Version: 2.2\nName: llama-cpp-python\nVersion: {VERSION}\n"
        )
        shutil.copy(fake_binding.__file__, source)
        (page := self.served / "simple/llama-cpp-python").mkdir(parents=True)
        self.sdist = page / f"{source.name}.tar.gz"
        with tarfile.open(self.sdist, "w:gz") as archive:
            archive.add(source, source.name)
        digest = hashlib.sha256(self.sdist.read_bytes()).hexdigest()
        (page / "index.html").write_text(f'<a href="{self.sdist.name}#sha256={digest}">source</a>')

    def publish(self, variant, **options):
        """Add a prebuilt wheel to the index. Its `llama_cpp.BUILD` is the variant's name."""
        ggml = "cuda" if variant.startswith("cu") else {"rocm72": "hip"}.get(variant, variant)
        page = self.served / "whl" / variant / "llama-cpp-python"
        return fake_binding.write_binding(page, variant, ggml, **options)

    def add_tool(self, name, script):
        (tool := self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)

    def add_nvidia_gpu(self, driver="12.4", capability="8.9"):
        self.add_tool(
            "nvidia-smi",
            f"""case "$1" in
            *name) echo NVIDIA GeForce RTX 4090;;
            *compute_cap) printf '%s\\n' {capability};;
            *) echo '| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {driver}   |';;
            esac""",
        )

    def add_amd_gpu(self, target):
        agents = [
            "  Name:                    AMD Ryzen 9 7950X",
            "  Marketing Name:          AMD Ryzen 9 7950X",
            f"  Name:                    {target}   ",
            "  Uuid:                    GPU-1",
            "  Marketing Name:          Radeon RX   ",
            f"      Name:                    amdgcn-amd-amdhsa--{target}",
        ]
        self.add_tool("rocminfo", "\n".join(f"echo '{line}'" for line in agents))

    def run(self, *command, fails=False, **variables):
        environment = self.environment | variables
        result = subprocess.run(
            command, cwd=self.root, env=environment, capture_output=True, text=True
        )
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result

    def install(self, *arguments, **options):
        """Run `make install`, and return what the installer said."""
        return self.run("make", "install", *arguments, **options).stderr

    def python(self, code):
        return self.run(self.root / ".venv/bin/python", "-c", code).stdout.strip()

    def installed(self):
        return self.python("import llama_cpp; print(llama_cpp.BUILD)")

    def builds(self):
        """The CMake flags of each compile so far."""
        return [json.loads(line) for line in self._build_log.read_text().splitlines()]


@pytest.fixture
def clone(tmp_path):
    if sys.platform != "linux":
        pytest.skip("The fake GPU tools and wheels are Linux's")
    handler = partial(_IndexHandler, directory=Path(tmp_path, "served"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests = []
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield Clone(tmp_path, server)
        finally:
            server.shutdown()
