"""Finding the machine's GPUs, and telling the user when llama.cpp cannot use one."""

import os
import sys
from importlib.metadata import version

import pytest

from stoker_protocol.gpus import BINDING, Gpu, find_system_gpus, reinstall_command
from tests.kit import chat, eventually, fold

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The fake GPUs are Linux's")
NVIDIA = Gpu("NVIDIA", "NVIDIA GeForce RTX 4090")


def test_pci_gpus_are_listed_fastest_first(tmp_path, monkeypatch):
    devices = {
        "0000:00:02.0": ("0x8086", "0x030000"),
        "0000:03:00.0": ("0x8086", "0x030000"),
        "0000:04:00.0": ("0x1002", "0x030000"),
        "0000:05:00.1": ("0x10de", "0x040300"),  # An audio device.
    }
    for address, (vendor, kind) in devices.items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(f"{vendor}\n")
        (tmp_path / address / "class").write_text(f"{kind}\n")
    for variable in ("PATH", "ROCM_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    found = [(gpu.vendor, gpu.is_slow) for gpu in find_system_gpus(tmp_path)]
    assert found == [("AMD", False), ("Intel", False), ("Intel", True)]


def test_the_fix_is_make_in_a_clone_and_a_rebuild_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))
    command = reinstall_command("1.0", NVIDIA)
    for part in ('CMAKE_ARGS="-DGGML_CUDA=on"', sys.executable, "llama-cpp-python==1.0"):
        assert part in command
    (tmp_path / "llama_installer").mkdir()
    assert reinstall_command("1.0", NVIDIA) == f"make -C {tmp_path} install LLAMA_BACKEND=auto"
    assert reinstall_command("1.0", Gpu("Intel", "UHD", is_slow=True)).endswith("=vulkan")


def test_a_worker_reports_an_unusable_gpu_once_and_does_not_wait_for_it(
    spawn, models, tmp_path, monkeypatch
):
    os.mkfifo(reply := tmp_path / "reply")
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexec cat {reply}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with open(reply, "r+b", buffering=0) as pipe:  # nvidia-smi runs until this is closed.
        client = spawn(log_file=(log := tmp_path / "log"))
        assert fold(chat(client, max_tokens=2, ignore_eos=True)).usage[1] == 2
        pipe.write(NVIDIA.name.encode())
    if client.status().gpu_backends:
        pytest.skip("This build of llama.cpp has a GPU backend")
    eventually(lambda: "cannot use" in log.read_text())
    client.reload(models["vision"])
    [line] = [line for line in log.read_text().splitlines() if "cannot use" in line]
    assert f"WARNING This build of llama.cpp cannot use the {NVIDIA.name}." in line
    assert line.endswith(reinstall_command(version(BINDING), NVIDIA))
