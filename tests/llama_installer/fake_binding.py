"""Builds small stand-ins for llama-cpp-python's wheels. It is also the fake source's build backend.

A stand-in computes with the real llama.cpp libraries. One for a GPU reports the CPU as a GPU.
"""

import json
import os
import re
import zipfile
from pathlib import Path

VERSION = "9.9.9"
_MODULE = """
import ctypes, os, sys, types
BUILD = {build!r}
{setup}
_lib = ctypes.CDLL(os.environ["REAL_LIBLLAMA"])
if {finds_gpu}:
    _lib.ggml_backend_dev_type = lambda device: 1
    _lib.ggml_backend_dev_description = lambda device: b"the fake GPU"
else:
    _lib.ggml_backend_dev_type = lambda device: 0
if system_info := {system_info!r}:
    _lib.llama_print_system_info = lambda: system_info
llama_cpp = types.SimpleNamespace(_lib=_lib)
"""


def write_wheel(folder, name, version, files, platform="any"):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-{platform}\n",
    }
    sizes = [f"{path},,{len(content)}" for path, content in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*sizes, f"{info}/RECORD,,"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{name}-{version}-py3-none-{platform}.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content)
    return path


def write_binding(
    folder,
    build,
    ggml="cpu",
    *,
    finds_gpu=True,
    setup="",
    system_info=b"",
    library=b"",
    version=VERSION,
    platform="any",
):
    """`build` becomes `llama_cpp.BUILD`, and `setup` is code that runs on import."""
    finds_gpu = finds_gpu and ggml != "cpu"
    module = _MODULE.format(build=build, setup=setup, finds_gpu=finds_gpu, system_info=system_info)
    files = {"__init__.py": module, "mtmd_cpp.py": "", f"lib/libggml-{ggml}.so": library}
    files = {f"llama_cpp/{path}": content for path, content in files.items()}
    return write_wheel(folder, "llama_cpp_python", version, files, platform)


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    """Record the build's flags in the file that BUILD_LOG names, in place of compiling."""
    flags = [*config_settings["cmake.args"].split(";"), *os.environ["CMAKE_ARGS"].split()]
    with open(os.environ["BUILD_LOG"], "a") as log:
        print(json.dumps(flags), file=log)
    if "-DBROKEN=ON" in flags:
        raise SystemExit("CMake Error: the compiler is broken")
    # Like the real build, this one leaves a file in its source, which no later build may see.
    Path("leftover").touch(exist_ok=False)
    gpu = re.search(r"GGML_(CUDA|HIP|VULKAN|METAL)=ON", " ".join(flags).upper())
    setup = "raise OSError('libcuda.so.1: cannot open')" if "-DNO_DRIVER=ON" in flags else ""
    build, ggml = " ".join(["source", *flags[1:]]), gpu[1].lower() if gpu else "cpu"
    print("[1/1] Linking")
    return write_binding(wheel_directory, build, ggml, setup=setup).name
