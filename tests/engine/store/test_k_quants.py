"""Imports that go through llama.cpp's quantiser."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gguf
import numpy as np
import psutil
import pytest

import stoker
from stoker_engine.backend.quantizer import quantize
from tests.engine.store import test_importer
from tests.engine.store.test_importer import reference_logprobs, write_checkpoint
from tests.kit import eventually


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Writes a checkpoint whose rows are as wide as a K-quant's block."""
    for name, value in {"WIDTH": 256, "HEAD": 64, "FFN": 256}.items():
        monkeypatch.setattr(test_importer, name, value)
    return write_checkpoint(tmp_path)


def stored_files(home):
    return sorted(each.name for each in home.rglob("imported-*"))


@pytest.mark.parametrize(("quant", "error"), [("Q2_K", 0.35), ("Q4_K_M", 0.08), ("Q6_K", 0.02)])
def test_a_k_quant_approximates_the_weights(client, weights, tmp_path, quant, error):
    reports = []
    model = client.models.pull(f"{tmp_path}:{quant.lower()}", on_progress=reports.append)
    progress = [each.progress for each in reports if each.stage == "import"]
    assert (progress, progress[-1]) == (sorted(progress), 1)
    assert os.listdir(os.path.dirname(model.path)) == [f"imported-{quant}.gguf"]
    [up] = (each for each in gguf.GGUFReader(model.path).tensors if "ffn_up" in each.name)
    assert up.tensor_type.name == quant[:4]
    original = weights["mlp.up_proj"]
    assert np.std(gguf.dequantize(up.data, up.tensor_type) - original) < error * np.std(original)


def test_a_k_quant_computes_what_its_checkpoint_does(client, weights, tmp_path):
    answer = client.completions.create(
        model=f"{tmp_path}:Q6_K", prompt=[40], max_tokens=1, logprobs=5
    )
    best = sorted(reference_logprobs(weights, [40], None), reverse=True)[:5]
    found = list(answer.choices[0].logprobs.top_logprobs[0].values())
    assert found == pytest.approx(best, abs=0.5)


@pytest.mark.parametrize("event", ["cancel", "quantiser killed", "worker killed"])
def test_an_interrupted_quantisation_leaves_no_model_and_no_process(
    spawn, weights, tmp_path, home, event
):
    client, name, started = spawn(None), f"{tmp_path}:Q4_K_M", threading.Event()
    worker = psutil.Process(client.status().pid)

    def find_quantizer():
        with suppress(psutil.Error):
            descendants = worker.children(recursive=True)
            return [each for each in descendants if "Q4_K_M" in each.cmdline()]

    with ThreadPoolExecutor() as pool:
        pull = pool.submit(client.models.pull, name, on_progress=lambda _: started.set())
        assert started.wait(60)
        while not (found := find_quantizer()):
            assert not pull.done()
        (quantizer := found[0]).suspend()
        if event == "cancel":
            client.interrupt_generate()
            assert isinstance(pull.exception(), stoker.AbortedError)
        elif event == "quantiser killed":
            quantizer.kill()
            assert f"quantiser ended with -{signal.SIGKILL:d}" in pull.exception().message
        else:
            worker.kill()
            with suppress(psutil.NoSuchProcess):
                quantizer.resume()
            assert pull.result().stored
    eventually(lambda: not quantizer.is_running() or quantizer.status() == psutil.STATUS_ZOMBIE)
    if event != "worker killed":
        eventually(lambda: stored_files(home) == [])
    assert client.reload(name).stored_id == name
    assert stored_files(home) == ["imported-Q4_K_M.gguf"]


def test_the_quantisers_errors_name_their_cause(models, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    with pytest.raises(stoker.ModelLoadError, match=r"cannot quantise.*failed to load"):
        list(quantize(damaged, tmp_path / "out", "Q4_K_M"))
    with pytest.raises(stoker.DownloadError, match="Cannot write"):
        list(quantize(models["dense"], tmp_path / "absent/out", "Q4_K_M"))
