"""`make install` picks the build of llama-cpp-python that suits the machine, and keeps it."""

import platform
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from llama_installer import hardware, wheels
from llama_installer.uv import InstallError
from stoker_protocol.gpus import find_system_gpus
from tests.llama_installer.fake_binding import write_binding, write_wheel

CUDA_VARIANTS = ["cu132", "cu130", "cu125", "cu124", "cu123", "cu122", "cu121", "cu118"]


def test_the_real_binding_passes_the_probe():
    report = wheels.probe(wheels.SITE_PACKAGES, None)
    assert any("mtmd" in name for name in report.libraries)
    assert report.features


@pytest.mark.parametrize(
    ("driver", "capability", "variants"),
    [
        ("13.3", "12.0", CUDA_VARIANTS[:-1]),
        ("13.1", "8.6", CUDA_VARIANTS[1:]),
        ("13.0", "6.1 8.6", CUDA_VARIANTS[2:]),
        ("12.10", "9.0", CUDA_VARIANTS[2:-1]),
        ("12.0", "7.5", ["cu118"]),
        ("12.0", "9.0", []),
        ("11.4", "7.5", []),
        ("12.4", "5.2", []),
    ],
)
def test_a_cuda_wheel_must_suit_the_driver_and_every_gpu(
    clone, monkeypatch, driver, capability, variants
):
    clone.add_nvidia_gpu(driver, capability)
    monkeypatch.setenv("PATH", str(clone.tools))
    if variants:
        assert hardware.wheel_variants("cuda") == variants
    else:
        with pytest.raises(InstallError, match=f"CUDA {driver} driver .* {capability}"):
            hardware.wheel_variants("cuda")


def test_apple_silicon_gets_metal(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert hardware.backends_for(find_system_gpus()) == ["metal", "cpu"]
    assert hardware.wheel_variants("metal") == ["metal"]


def test_the_newest_listed_wheel_that_the_driver_runs_is_installed_and_kept(clone):
    clone.add_nvidia_gpu(driver="12.4")
    for variant in ("cpu", "cu121", "cu122", "cu130"):
        clone.publish(variant)
    clone.publish("cu124", version="1.0")
    said = clone.install()
    assert "Found NVIDIA GeForce RTX 4090" in said
    assert "Installed the prebuilt wheel. It runs on the fake GPU." in said
    assert clone.installed() == "cu122"

    clone.requests.clear()
    clone.add_tool("nvidia-smi", "echo > detected")
    assert clone.install() == ""
    clone.run("make", "test-ray", fails=True)  # It syncs another group, and then finds no pytest.
    clone.run("make", "install-client")
    assert (clone.installed(), clone.requests, clone.builds()) == ("cu122", [], [])
    assert not (clone.root / "detected").exists()


@pytest.mark.parametrize(("target", "variant"), [("gfx1100", "rocm72"), ("gfx1031", "vulkan")])
def test_an_amd_gpu_gets_rocm_if_the_wheel_has_code_for_it(clone, target, variant):
    clone.add_amd_gpu(target)
    for each in ("cpu", "rocm72", "vulkan"):
        clone.publish(each)
    assert "Found Radeon RX" in clone.install()
    assert clone.installed() == variant


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"setup": "raise OSError('GLIBC_2.99 not found')"}, "GLIBC_2.99 not found"),
        ({"setup": "os.kill(os.getpid(), 4)"}, "instructions that this CPU lacks"),
        ({"finds_gpu": False}, "it finds no GPU"),
        ({"platform": "win_amd64"}, "platform"),
    ],
)
def test_a_wheel_that_does_not_work_gives_way_to_a_compile(clone, fault, reason):
    clone.add_nvidia_gpu()
    clone.add_tool("nvcc", "echo release 12.4")
    clone.publish("cu124", **fault)
    assert reason in clone.install()
    assert clone.installed() == "source -DGGML_CUDA=ON"


def test_a_wheel_built_for_a_newer_cpu_is_refused(tmp_path, clone, monkeypatch):
    wheel = write_binding(tmp_path, "cpu", system_info=b"CPU : AVX2 = 1 | AVX512 = 1 | ")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    monkeypatch.setenv("REAL_LIBLLAMA", clone.environment["REAL_LIBLLAMA"])
    monkeypatch.setattr(wheels, "cpu_features", lambda: {"avx", "avx2"})
    with pytest.raises(InstallError, match="it uses avx512f, which this CPU lacks"):
        wheels.probe(tmp_path / "site", "cpu")


def test_cudas_libraries_are_fetched_where_there_is_only_a_driver(clone, tmp_path):
    def library(name, *flags):
        command = ["cc", "-shared", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed", *flags]
        subprocess.run([*command, f"-Wl,-soname,{name}", "-o", name], cwd=tmp_path, check=True)
        return (tmp_path / name).read_bytes()

    for package, name in (("cuda_runtime", "libcudart.so.11.0"), ("cublas", "libcublas.so.11")):
        project = f"nvidia_{package}_cu11"
        files = {f"nvidia/{package}/lib/{name}": library(name)}
        write_wheel(clone.served / "simple" / project.replace("_", "-"), project, "11.8", files)
    cuda = library("libggml-cuda.so", "libcudart.so.11.0", "libcublas.so.11", "-Wl,-rpath,$ORIGIN")
    clone.publish("cu118", library=cuda, setup="ctypes.CDLL(__path__[0] + '/lib/libggml-cuda.so')")
    clone.add_nvidia_gpu(driver="11.8")
    clone.install()
    assert clone.installed() == "cu118"

    clone.install("LLAMA_BACKEND=cpu")
    assert not list(clone.root.glob(".venv/lib/*/site-packages/llama_cpp/lib/libcu*"))


def test_a_fallback_to_the_cpu_is_explained_and_can_be_retried(clone):
    clone.add_nvidia_gpu()
    clone.add_tool("nvcc", "echo release 13.0")
    clone.publish("cpu")
    said = clone.install()
    for reason in ("has no 9.9.9 wheel for cu124", "newer than the driver", "glslc is not found"):
        assert reason in said
    assert "make install LLAMA_BACKEND=auto" in said
    assert clone.installed() == "cpu"

    clone.publish("cu124")
    clone.install("LLAMA_BACKEND=auto")
    assert clone.installed() == "cu124"


def test_a_choice_is_remembered_and_one_that_fails_changes_nothing(clone):
    clone.add_nvidia_gpu()
    for variant in ("cpu", "cu124", "vulkan"):
        clone.publish(variant)
    for backend, variant in (("cuda", "cu124"), ("vulkan", "vulkan"), ("cpu", "cpu")):
        clone.install(f"LLAMA_BACKEND={backend}")
        assert clone.install() == ""
        assert clone.installed() == variant

    clone.publish("metal", finds_gpu=False)
    assert "No build" in clone.install("LLAMA_BACKEND=metal", "LLAMA_BUILD=wheel", fails=True)
    said = clone.install("CMAKE_ARGS=-DBROKEN=ON", "LLAMA_BACKEND=cpu", fails=True)
    assert "CMake Error: the compiler is broken" in said
    assert "must be one of: auto, cuda" in clone.install("LLAMA_BACKEND=nvidia", fails=True)
    assert clone.install() == ""
    assert clone.installed() == "cpu"


def test_each_set_of_cmake_flags_is_compiled_once_per_machine(clone):
    clone.publish("cpu")
    for flags in ("-DGGML_VULKAN=on", "-DGGML_CUDA=on -DA=1", "-DGGML_VULKAN=on"):
        clone.install(CMAKE_ARGS=flags)
        assert clone.installed() == f"source {flags}"
    assert clone.install() == ""
    shutil.rmtree(clone.root / ".venv")
    assert "Reusing the build" in clone.install(CMAKE_ARGS="-DGGML_VULKAN=on")
    first, _ = clone.builds()
    option, _, file = first[0].partition("=")
    assert option == "-DCMAKE_PROJECT_llama.cpp_INCLUDE"
    assert "set(LLAMA_BUILD_COMMON OFF" in Path(file).read_text()


def test_cmake_args_can_build_for_a_gpu_that_this_machine_lacks(clone):
    said = clone.install(CMAKE_ARGS="-DGGML_CUDA=on -DNO_DRIVER=ON")
    assert "as asked, although it does not run (OSError: libcuda.so.1" in said
    assert list(clone.root.glob(".venv/lib/*/site-packages/llama_cpp/lib/libggml-cuda.so"))


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_index_is_reported_and_the_source_is_compiled(clone, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        said = clone.install("LLAMA_BACKEND=cpu", LLAMA_WHEEL_INDEX=url)
    assert f"{url} cannot be reached" in said
    assert ("no answer in 5 s" if listens else "refused") in said
    assert clone.installed() == "source"


@pytest.mark.parametrize("ggml", ["cpu", "sycl"])
def test_a_build_that_was_installed_by_hand_is_kept(clone, tmp_path, ggml):
    clone.run("make", "install-client")
    wheel = write_binding(tmp_path, "by hand", ggml)
    clone.run(clone.environment["UV"], "pip", "install", "--python", ".venv", wheel)
    clone.install()
    assert (clone.installed(), clone.builds()) == ("by hand", [])


def test_the_locked_source_is_fetched_after_a_wheel_install_and_its_hash_is_checked(clone):
    clone.publish("cpu")
    clone.install()
    code = "from llama_installer.source import *; print(llama_cpp_folder())"
    original = clone.sdist.read_bytes()
    clone.sdist.write_bytes(original[:4] + b"\1\2\3\4" + original[8:])  # gzip's time stamp.
    assert "Hash mismatch" in clone.run(".venv/bin/python", "-c", code, fails=True).stderr
    clone.sdist.write_bytes(original)
    assert Path(clone.python(code), "README").read_text() == "llama.cpp"
    assert clone.builds() == []
