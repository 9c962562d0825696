"""A GPU for tests: llama.cpp's RPC backend, connected to a server that has little memory.

llama.cpp treats it as any other GPU, so fitting, offloading, failed allocations and the loss of a
device all happen for real. It computes on the CPU, and says nothing about speed.
"""

import socket
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from tests import llama_cpp_source
from tests.kit import eventually

FOLDER = Path(__file__).parent


def build():
    """Compile the backend and the server against the installed ggml, and return their paths."""
    out = platformdirs.user_cache_path("stoker-tests") / f"rpc-{version('llama-cpp-python')}"
    out.mkdir(parents=True, exist_ok=True)
    ggml = llama_cpp_source.models_folder().parent / "ggml"
    installed = Path(find_spec("llama_cpp").origin).parent / "lib"
    compiler = ["c++", "-std=c++17", "-O1", "-pthread", f"-I{ggml}/include", f"-I{ggml}/src"]
    libraries = [f"-L{installed}", "-lggml", "-lggml-base"]
    library, server = out / "libggml-rpc.so", out / "server"
    if not library.exists():
        sources = [f"{ggml}/src/ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
        command = [*compiler, "-shared", "-fPIC", *sources, *libraries, "-o", library]
        subprocess.run(command, check=True)
    command = [*compiler, FOLDER / "server.cpp", library, *libraries, f"-Wl,-rpath,{installed}"]
    subprocess.run([*command, "-o", server], check=True)
    return library, server


class RpcGpu:
    """One running server."""

    def __init__(self, server, folder, capacity, reported):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.endpoint, self._usage = f"127.0.0.1:{self.port}", folder / f"usage-{self.port}"
        arguments = [server, self.endpoint, str(capacity), str(reported), self._usage]
        self._process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        eventually(self._is_listening)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @property
    def used_bytes(self):
        return int(self._usage.read_text())

    def close(self):
        self._process.kill()
        self._process.wait()
