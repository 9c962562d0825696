"""The commands other than `run` and the servers."""

import json
import os
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import gguf
import pytest

from stoker.cli import doctor
from stoker.cli.gguf_header import read_summary
from stoker_protocol.gpus import BINDING, Gpu, reinstall_command
from tests.cli_kit import cli, document, output
from tests.fake_hub import FakeHub
from tests.kit import ENDLESS, STOKER, chat, fold, loaded, take


def test_starting_imports_nothing_slow():
    code = "import sys, stoker.cli\ntry: stoker.cli.main()\nfinally: print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True).split()
    assert {"pull", "doctor"} <= set(words)
    assert not {"rich", "prompt_toolkit", "numpy", "anyio"} & set(words)


def test_version():
    assert output("--version").startswith("stoker 0.")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["ps"], 4, "No worker is running"),
        (["ps", "--wach"], 2, "--watch"),
        (["run", "any"], 2, "nothing to answer"),
        (["run", "any", "Hi", "-o", "topp=1"], 2, "Did you mean `top_p`"),
    ],
)
def test_a_failure_prints_one_line_and_sets_the_exit_code(arguments, code, cause):
    result = cli(*arguments)
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1)
    assert cause in result.err


def test_a_closed_pipe_prints_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        done = subprocess.run([*STOKER, "--version"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_model_is_pulled_listed_shown_and_removed(command, connect, models, monkeypatch):
    with closing(FakeHub()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.repos["acme/tiny"] = {"tiny-Q8_0.gguf": Path(models["dense"]).read_bytes()}
        command("worker")
        (client := connect()).keep_alive()
        pulled = cli("pull", "acme/tiny")
    assert pulled.out.startswith("Stored acme/tiny:Q8_0")
    assert pulled.err == "Downloading acme/tiny\n"
    assert output("ls").splitlines()[1].startswith("acme/tiny:Q8_0 ")
    with monkeypatch.context() as shell:
        shell.setenv("_STOKER_COMPLETE", "complete_bash")
        shell.setenv("COMP_WORDS", "stoker run ac")
        shell.setenv("COMP_CWORD", "2")
        assert output() == "acme/tiny:Q8_0\n"

    client.reload("acme/tiny")
    shown = document("show", "acme/tiny")
    assert (shown["header"]["architecture"], shown["loaded"]["device"]) == ("llama", "CPU")
    assert shown["header"]["quantization"] == shown["details"]["quantization"]
    assert output("unload", "acme/tiny:Q8_0") == "Unloaded acme/tiny:Q8_0\n"
    assert loaded(client) == []
    output("rm", "acme/tiny")
    assert client.models.list() == []
    assert cli("rm", "acme/tiny").code == 3


def test_the_gguf_summary_matches_the_library_and_is_none_for_a_truncated_file(models, tmp_path):
    tensors = gguf.GGUFReader(models["hybrid"]).tensors
    assert read_summary(models["hybrid"]).parameters == sum(each.n_elements for each in tensors)
    for length in (0, 20, 300):
        (cut := tmp_path / "cut.gguf").write_bytes(Path(models["dense"]).read_bytes()[:length])
        assert read_summary(str(cut)) is None


def test_ps_shows_an_open_request_and_cancel_stops_it(client, command, models, monkeypatch):
    monkeypatch.setenv("STOKER_ENDPOINT", client.endpoint)
    chunks = take(stream := chat(client, **ENDLESS), 1)
    watching = command("ps", "--watch", "--json", stdout=subprocess.PIPE)
    assert stream.id in [each["id"] for each in json.loads(watching.stdout.readline())["requests"]]
    page = output("ps")
    for fact in (models["dense"], "CPU", "clients", "waiting", "tokens/s", stream.id[:8]):
        assert fact in page
    assert output("cancel", stream.id[:8]).startswith(f"Cancelled {stream.id}")
    assert fold([*chunks, *stream]).finishes == {0: "abort"}
    assert any(stream.id.encode() not in line for line in watching.stdout)


def test_bench_gives_the_figures_of_each_run(endpoint, models, monkeypatch):
    monkeypatch.setenv("STOKER_ENDPOINT", endpoint)
    result = document("bench", models["dense"], "--runs", 2, "--tokens", 4, "--prompt-tokens", 32)
    assert len(result["runs"]) == 2
    assert all(figure > 0 for run in result["runs"] for figure in run.values())


def test_doctor_notices_a_gpu_that_the_build_cannot_use(tmp_path, monkeypatch):
    (fake := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GeForce RTX 4090\n")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = cli("doctor")
    if "cuda, cpu" in result.out or "Apple" in result.out:
        pytest.skip("This machine has a GPU of its own")
    assert result.code == 1
    assert "cannot use the NVIDIA GeForce RTX 4090" in result.out
    assert reinstall_command(version(BINDING), Gpu("NVIDIA", "")) in result.out
    assert "cannot use" not in result.err


def test_doctor_says_why_no_worker_can_start(faults):
    faults(crash_at_start=1)
    result = cli("doctor", "--json")
    [finding] = json.loads(result.out)["findings"]
    assert (result.code, result.err) == (1, "")
    assert "libcuda.so.1" in finding["text"]
    assert "install" in finding["command"].split()


def test_doctor_tells_a_missing_driver_from_a_wrong_build():
    amd, intel = Gpu("AMD", "Radeon"), Gpu("Intel", "UHD", is_slow=True)
    assert doctor.explain_unused_gpu(amd, ["cuda"], "1.0").command == reinstall_command("1.0", amd)
    assert "driver" in doctor.explain_unused_gpu(amd, ["vulkan"], "1.0").text
    assert doctor.explain_unused_gpu(intel, [], "1.0").level == "note"
